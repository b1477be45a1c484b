//! Looking users up, off the event loop, and outlasting an outage of the directory that knows them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use qyard_host::accounts;
use qyard_model::{Account, Refusal, UserId};
use tokio::sync::Semaphore;

use crate::site::{blocking, locked};

/// A change of somebody's groups holds after this long.
const FRESH_FOR: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
/// A directory that hangs keeps no more threads than this.
const LOOK_UPS_AT_ONCE: usize = 8;

/// For each user, when it was last asked for and what the answer was.
type Answers<T> = Mutex<HashMap<UserId, (Instant, Option<T>)>>;

pub(crate) struct Directory {
    known: Answers<Arc<Account>>,
    /// A name stays when its account goes, for the lists of history.
    names: Answers<String>,
    turns: Arc<Semaphore>,
}

impl Directory {
    pub(crate) fn new() -> Self {
        Self { known: Mutex::default(), names: Mutex::default(), turns: Arc::new(Semaphore::new(LOOK_UPS_AT_ONCE)) }
    }

    /// While the directory fails or hangs, the last answer stands.
    pub(crate) async fn account(&self, user: UserId) -> Result<Arc<Account>, Refusal> {
        let (is_fresh, mut account) = match locked(&self.known).get(&user) {
            Some((at, account)) => (at.elapsed() < FRESH_FOR, account.clone()),
            None => (false, None),
        };
        if !is_fresh {
            let look_up = async {
                let turn = self.turns.clone().acquire_owned().await;
                blocking(move || (accounts::look_up(user), turn).0).await
            };
            match tokio::time::timeout(ANSWER_WITHIN, look_up).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(found) => account = found.map(Arc::new),
                Err(error) => tracing::warn!("cannot look up user {}: {error}", user.0),
            }
            locked(&self.known).insert(user, (Instant::now(), account.clone()));
        }
        account
            .ok_or_else(|| Refusal::unavailable(format!("user {} cannot be looked up on this host just now", user.0)))
    }

    /// The number, for a user who has no name. It may block, so it is not for the event loop.
    pub(crate) fn name(&self, user: UserId) -> String {
        let is_usable = |(at, name): &&(Instant, Option<String>)| name.is_some() || at.elapsed() < FRESH_FOR;
        let known = locked(&self.names).get(&user).filter(is_usable).map(|(_, name)| name.clone());
        let name = known.unwrap_or_else(|| {
            let name = accounts::name_of(user);
            locked(&self.names).insert(user, (Instant::now(), name.clone()));
            name
        });
        name.unwrap_or_else(|| user.0.to_string())
    }
}
