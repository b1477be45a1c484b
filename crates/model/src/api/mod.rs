//! What the HTTP API carries.
//!
//! Requests refuse unknown fields, so that an older daemon never drops a newer option in silence.

mod hosts;
mod options;
mod records;
mod requests;
mod site;
mod views;

pub use hosts::*;
pub use options::*;
pub use records::*;
pub use requests::*;
pub use site::*;
pub use views::*;
