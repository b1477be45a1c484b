//! The only code that adds or removes spans, so that tallies and indexes follow them.

use qyard_model::ledger::{Place, Span, SpanKey};
use qyard_model::{JobId, Tasks};

use crate::Core;

impl Core {
    pub(crate) fn put_span(&mut self, span: Span) {
        self.index_span(span);
        self.dirty_spans.insert(span.key());
    }

    pub(crate) fn index_span(&mut self, span: Span) {
        *self.entry_mut(span.job).job.tally.of(span.place.state()) += span.tasks.count();
        if span.place == Place::Queued {
            self.queued.insert(span.key());
        }
        if let Some(shepherd) = span.place.shepherd() {
            self.lanes.add_span(&span, shepherd);
        }
        self.spans.insert(span.key(), span);
    }

    /// Removes `tasks`, which lie within the span at `key`, and leaves the rest of it in place.
    pub(crate) fn take_tasks(&mut self, key: SpanKey, tasks: Tasks) -> Span {
        let span = self.spans.remove(&key).expect("the span exists");
        self.dirty_spans.insert(key);
        *self.entry_mut(span.job).job.tally.of(span.place.state()) -= span.tasks.count();
        self.queued.remove(&key);
        if let Some(shepherd) = span.place.shepherd() {
            self.lanes.remove_span(&span, shepherd);
        }
        for rest in span.tasks.without(tasks) {
            self.put_span(Span { tasks: rest, ..span });
        }
        Span { tasks, ..span }
    }

    pub(crate) fn move_tasks(&mut self, key: SpanKey, tasks: Tasks, place: Place) -> Span {
        let span = Span { place, ..self.take_tasks(key, tasks) };
        self.put_span(span);
        span
    }

    /// The spans that touch `tasks`, each with the part of it that does.
    pub(crate) fn spans_within(&self, job: JobId, tasks: Tasks) -> impl Iterator<Item = (Span, Tasks)> {
        self.spans
            .range((job, tasks.first)..=(job, u32::MAX))
            .map_while(move |(_, span)| Some((*span, span.tasks.overlap(tasks)?)))
    }

    pub(crate) fn first_queued(&self, job: JobId) -> Option<Span> {
        self.queued.range((job, 0)..=(job, u32::MAX)).next().map(|key| self.spans[key])
    }
}
