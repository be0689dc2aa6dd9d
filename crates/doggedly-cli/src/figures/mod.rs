//! Tables, charts and pages, for `report` and `simulate`.

pub mod chart;
pub mod html;
pub mod table;
