//! This machine's addresses, and TCP connections that notice a dead peer.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::net::if_::InterfaceFlags;
use rustix::net::sockopt;

const PROBE_EVERY: Duration = Duration::from_secs(2);
const PROBES: u32 = 3;

/// Those by which other machines may reach it.
pub fn own_addresses() -> Vec<IpAddr> {
    let interfaces =
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v6 =
            || address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6);
        address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip())).or_else(v6)
    });
    addresses.filter(|ip| !ip.is_loopback()).collect()
}

/// With `is_impatient`, it also fails when what was sent is not taken in as long.
pub fn watch_for_silence(connection: impl AsFd, is_impatient: bool) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&connection, true)?;
    sockopt::set_socket_keepalive(&connection, true)?;
    sockopt::set_tcp_keepidle(&connection, PROBE_EVERY)?;
    sockopt::set_tcp_keepintvl(&connection, PROBE_EVERY)?;
    sockopt::set_tcp_keepcnt(&connection, PROBES)?;
    let patience = if is_impatient { PROBE_EVERY * PROBES } else { Duration::ZERO };
    Ok(sockopt::set_tcp_user_timeout(&connection, patience.as_millis() as u32)?)
}
