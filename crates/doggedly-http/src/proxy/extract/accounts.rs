//! Putting the extraction chain's tries on record, and halting when they call for it.

use std::time::SystemTime;

use doggedly::clock;
use doggedly_core::{
    Chain, FinalState, Kind, Next, Reason, Record, Redactor, Tick, format_duration,
};

use super::exchange::Exchange;
use super::ledger::Order;
use super::{Extractor, Halt};
use crate::proxy::source::{Source, mask_exits};

const EXCERPT_BYTES: usize = 300;

impl Extractor {
    /// Counts and records a try.
    pub(super) fn account(
        &self,
        order: Order,
        attempt: u32,
        began: Tick,
        exchange: &Exchange,
        outcome: Option<(Kind, Next)>,
    ) {
        let now = clock::now();
        let (kind, next) = outcome.unzip();
        let mut books = self.books();
        books.redactor = books
            .redactor
            .with_secrets(exchange.exits.iter().flat_map(|exit| exit.proxy.secrets()));
        books.summary.extracted += exchange.exits.len() as u64;
        if let Some(kind) = kind {
            *books.summary.kinds.entry(kind).or_default() += 1;
        }
        let Source { halt_rate, halt_after, redactor, request, .. } = &self.source;
        let sustained = books.stretch.count(now, kind.is_some(), *halt_rate, *halt_after);
        drop(books);

        if let Some(log) = &self.log {
            let url = request.url(order.count, Redactor::MASK);
            log.write(&Record {
                time: SystemTime::now(),
                chain: Chain::Extraction,
                request_id: format!("extract-{:08x}-{}", self.run, order.number).into(),
                endpoint: redactor.endpoint(url.as_str()),
                filters: redactor.filters(&request.with_body_as_query(&url, order.count)),
                status: exchange.status,
                error_type: kind,
                attempt,
                wait_ms: next.map_or(0, |next| next.wait().as_millis() as u64),
                result_count: Some(exchange.exits.len() as u64),
                elapsed_ms: (now - began).as_millis() as u64,
                final_state: next.map_or(FinalState::Done, Next::final_state),
                ..Record::default()
            });
        }
        if let (Some(share), Some((kind, Next::Retry { .. }))) = (sustained, outcome) {
            let message = format!(
                "{:.0}% of tries have failed for {}; check the provider's status, or raise halt_rate or halt_after in the source",
                share * 100.0,
                format_duration(*halt_after),
            );
            self.halt(self.describe(kind, None, &message, exchange));
        }
    }

    /// Counts an order as failed, and halts.
    pub(super) fn give_up(&self, kind: Kind, reason: Reason, attempts: u32, exchange: &Exchange) {
        let detail = exchange
            .failure
            .as_ref()
            .map_or("the provider's rate limit left no time", |(_, detail)| detail);
        let detail = self.books().redactor.text(detail).into_owned();
        self.halt(self.describe(
            kind,
            Some(reason),
            &Halt::explain(kind, reason, attempts, &detail),
            exchange,
        ));
        let summary = &mut self.books().summary;
        summary.pending -= 1;
        summary.failed += 1;
    }

    fn describe(
        &self,
        kind: Kind,
        reason: Option<Reason>,
        message: &str,
        exchange: &Exchange,
    ) -> Halt {
        let excerpt =
            self.books().redactor.excerpt(mask_exits(&exchange.body).as_bytes(), EXCERPT_BYTES);
        Halt {
            kind,
            reason,
            status: exchange.status,
            excerpt: (!excerpt.is_empty()).then_some(excerpt),
            message: message.to_owned(),
        }
    }
}
