//! Who is at the other end of a connection.

use std::net::{IpAddr, SocketAddr};

use qyard_model::cluster::HostRole;
use qyard_model::{GroupId, HostId, Refusal, UserId};

use crate::site::Site;

/// By these words a host knows that it has been forgotten.
pub(crate) const REVOKED: &str = "its certificate is revoked";
const LOGGED_CHARS: usize = 300;

#[derive(Clone, Copy)]
pub(crate) enum Peer {
    /// As the kernel says.
    User(UserId, GroupId),
    /// As its certificate says.
    Host { host: HostId, role: HostRole, from: Option<IpAddr> },
    /// With no certificate, as a host that is about to join.
    Stranger(SocketAddr),
}

impl Peer {
    pub(crate) fn itself() -> Self {
        Self::Host { host: HostId::HERE, role: HostRole::Full, from: None }
    }

    /// If it has come over the network.
    pub(super) fn address(self) -> Option<IpAddr> {
        match self {
            Self::User(..) => None,
            Self::Host { from, .. } => from,
            Self::Stranger(from) => Some(from.ip()),
        }
    }

    /// The host, if it is in the roster at this moment and may do what takes `needed`.
    pub(crate) fn vouched(self, site: &Site, needed: HostRole) -> Result<HostId, Refusal> {
        let standing = site.standing();
        Err(Refusal::forbidden(match self {
            Self::Host { from: None, host, .. } => return Ok(host),
            Self::Host { host, role, .. } => {
                let (who, member) = (standing.describe(host), standing.member(host).filter(|_| host != HostId::HERE));
                match member.map(|member| [member.role, role]) {
                    Some(roles) if needed == HostRole::Execute || roles == [HostRole::Full; 2] => return Ok(host),
                    Some(_) => format!("{who} only runs jobs, and cannot submit or give commands to other hosts"),
                    None => format!("{who} is not in the cluster, so {REVOKED}; `qyard cluster leave` ends its part"),
                }
            }
            Self::Stranger(_) => "it has shown no certificate".into(),
            Self::User(..) => "that request is only for other hosts".into(),
        }))
    }

    pub(crate) fn log_refusal(self, why: impl std::fmt::Display) {
        let why: String = qyard_model::printable(why.to_string().as_bytes()).chars().take(LOGGED_CHARS).collect();
        self.address().into_iter().for_each(|from| tracing::warn!("refused a request from {from}: {why}"));
    }
}
