//! The two slips with quotes that the CSV library passes over in silence.
//!
//! It takes a quote after a space for text, and joins text after a closing quote to the cell. The
//! second is how a file written without quoting loses rows: they vanish between two stray quotes.

use std::collections::VecDeque;
use std::io::{self, Read};

#[derive(Clone, Copy)]
enum Within {
    CellStart,
    Plain,
    Quoted,
    /// Just past a quote that either ends the cell or is the first of a pair.
    Quote,
    Closed,
}

/// Drops the spaces before each cell, and notes where text follows a closing quote.
pub(super) struct Quotes<R> {
    pub source: R,
    separator: u8,
    within: Within,
    passed: u64,
    strays: VecDeque<u64>,
}

impl<R> Quotes<R> {
    pub fn new(source: R, separator: u8) -> Self {
        Self { source, separator, within: Within::CellStart, passed: 0, strays: VecDeque::new() }
    }

    /// Whether text followed a closing quote between the last `end` given and this one.
    pub fn stray_before(&mut self, end: u64) -> bool {
        let count = self.strays.partition_point(|&offset| offset < end);
        self.strays.drain(..count).len() > 0
    }

    /// Whether to pass this byte on.
    fn keeps(&mut self, byte: u8) -> bool {
        self.within = match (self.within, byte) {
            (Within::Quoted, b'"') => Within::Quote,
            (Within::Quoted, _) | (Within::CellStart | Within::Quote, b'"') => Within::Quoted,
            _ if byte == self.separator || byte == b'\n' || byte == b'\r' => Within::CellStart,
            (Within::CellStart, b' ' | b'\t') => return false,
            (Within::CellStart | Within::Plain, _) => Within::Plain,
            (Within::Quote | Within::Closed, b' ' | b'\t' | 0x1a) => Within::Closed,
            (Within::Quote | Within::Closed, _) => {
                self.strays.push_back(self.passed);
                Within::Plain
            }
        };
        self.passed += 1;
        true
    }
}

impl<R: Read> Read for Quotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (read, mut kept) = (self.source.read(buffer)?, 0);
            for index in 0..read {
                buffer[kept] = buffer[index];
                kept += usize::from(self.keeps(buffer[kept]));
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}
