//! Reading and wording the errors of calls.

use std::error::Error;

use tonic::{Code, Status};

use crate::connection::DialError;

/// The error and its causes as one text, with a node's status reduced to what the node said.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        match cause.downcast_ref::<Status>() {
            Some(status) if status.source().is_some() => {
                parts.push(format!("the call broke off: {}", error.root_cause()));
                break;
            }
            Some(status) if status.message().is_empty() => parts.push(status.code().description().to_owned()),
            Some(status) => parts.push(status.message().to_owned()),
            None => parts.push(cause.to_string()),
        }
    }
    parts.join(": ")
}

/// Whether a node that is restarting can fail this way, so that trying again may help.
pub fn may_pass(error: &anyhow::Error) -> bool {
    // A status has a source only when it was made on this side, from a broken connection.
    let lost = |status: &Status| status.code() == Code::Unavailable || status.source().is_some();
    error.downcast_ref::<DialError>().is_some_and(DialError::may_pass) || error.downcast_ref().is_some_and(lost)
}

/// The code with which a node refused a call.
pub fn code(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref().map(Status::code)
}
