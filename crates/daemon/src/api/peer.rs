//! Who is at the other end of a connection.

use std::net::{IpAddr, SocketAddr};

use qyard_model::cluster::HostRole;
use qyard_model::{GroupId, HostId, Refusal, UserId};

use crate::site::Site;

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

    /// The host, if it is in the roster at this moment and may do what takes `needed`. A refusal is logged.
    pub(crate) fn vouched(self, site: &Site, needed: HostRole) -> Result<HostId, Refusal> {
        let standing = site.standing();
        let (who, why) = match self {
            Self::Host { from: None, host, .. } => return Ok(host),
            Self::Host { host, role, from: Some(from) } => {
                let (who, member) = (standing.describe(host), standing.member(host).filter(|_| host != HostId::HERE));
                let why = match member.map(|member| [member.role, role]) {
                    Some(roles) if needed == HostRole::Execute || roles == [HostRole::Full; 2] => return Ok(host),
                    Some(_) => format!("{who} only runs jobs, and cannot submit or give commands to other hosts"),
                    None => format!(
                        "{who} is not in the cluster, so its certificate is revoked; `qyard cluster leave` ends its part"
                    ),
                };
                (from.to_string(), why)
            }
            Self::Stranger(from) => (from.to_string(), "it has shown no certificate".into()),
            Self::User(user, _) => (format!("user {}", user.0), "that request is only for other hosts".into()),
        };
        tracing::warn!("refused a request from {who}: {why}");
        Err(Refusal::forbidden(why))
    }
}
