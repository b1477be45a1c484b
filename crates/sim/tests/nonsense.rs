//! A host is sent tasks that no sound home would send.

use qyard_core::{Core, Effect, Visitor};
use qyard_model::config::{Config, Document};
use qyard_model::custody::{Cause, Manner, More, Offer, ToHome, ToHost, WINDOW};
use qyard_model::{Account, Capacity, DEFAULT_QUEUE, GroupId, HostId, JobId, ShepherdId, Tasks, Time, UserId};
use qyard_store::Store;

const NOW: Time = Time(1);
const HOME: HostId = HostId(1);
const LANE: ShepherdId = ShepherdId(ShepherdId::LAST_LOCAL.0 + 1);

fn offered(position: u32) -> (Core, Store) {
    let (mut store, config) =
        (Store::in_memory().unwrap(), Config::read(&Document::initial(), Default::default(), false));
    let terms = (config.unwrap().into(), Capacity { cpus: 1, ..Capacity::default() }.into());
    let mut core = Core::restore(NOW, terms, store.load(NOW).unwrap().0, &[], ShepherdId(0), &*store).unwrap();
    let offer =
        Offer { lane: LANE, job: JobId(1), position, attempt: 1, queue: DEFAULT_QUEUE.into(), manner: Manner::Prompt };
    let visitor = Visitor {
        owner: Account::nameless(UserId(1), GroupId(1)).into(),
        group: GroupId(1),
        settings: Default::default(),
        fingerprint: 0,
        payload: Default::default(),
        stages_in: false,
        copies_files: false,
    };
    core.offered(NOW, HOME, &offer, Ok(visitor));
    store.apply(&core.take_changes()).unwrap();
    (core, store)
}

#[test]
fn a_task_beyond_any_array_is_refused() {
    let effects = offered(u32::MAX).0.take_effects();
    assert!(matches!(effects[..], [Effect::ToHome(HOME, ToHome::Returned { cause: Cause::Refused(_), .. })]));
}

#[test]
fn only_a_sound_run_of_more_tasks_is_taken() {
    for (first, last, taken) in [(1, 3, 3), (9, 3, 0), (1, WINDOW + 1, 0), (u32::MAX, u32::MAX, 0)] {
        let (mut core, mut store) = offered(0);
        let more =
            More { lane: LANE, job: JobId(1), follows: 1, tasks: Tasks { first, last }, attempt: 1, lines: None };
        core.hear_home(NOW, HOME, ToHost::More(more.into()), &*store).unwrap();
        store.apply(&core.take_changes()).unwrap();
        let guest = store.find_job(core.guest_in(HOME, LANE).unwrap()).unwrap().unwrap();
        assert_eq!(guest.tally.queued, 1 + taken, "{first} to {last}");
    }
}
