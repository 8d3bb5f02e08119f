//! What `keelwatch rescue` asks of its copy on a host, on stdin, and what that answers on stdout. No key is in either.

use jiff::Timestamp;
use keelwatch_node_files::Inventory;
use keelwatch_x509::Bundle;
use serde::{Deserialize, Serialize};

use crate::task::Signing;

/// It holds the backups, and for the length of a rescue, the program. A rotation's clean-up does not touch it.
pub const RESCUE_FOLDER: &str = "/var/lib/keelwatch-rescue";
/// The prefix of the answer's line. A login may print others.
pub const ANSWER: &str = "keelwatch-rescue-answer ";

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    pub version: String,
    pub order: RescueOrder,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum RescueOrder {
    Look,
    CheckHealth,
    Sign(Signing),
    /// Back up, and put these certificates in place of the old ones. It restarts nothing.
    Replace {
        certificates: Bundle,
        restart_servers: bool,
        restart_pods: bool,
    },
    /// Restart what is older than its files, and wait this long for the host to work.
    Restart {
        seconds: u64,
    },
    /// On a worker by itself: get the CA and a certificate from the cluster.
    Rejoin {
        token: String,
    },
    /// On a control-plane host, through the API: bring the workloads back, and try a new pod on each node.
    Finish {
        restart_pods: bool,
        at_a_console: bool,
    },
    /// The part of `Finish` that says which nodes do not report, and what to run on them.
    FindSilentNodes {
        at_a_console: bool,
    },
    /// The rescue is over.
    Forget,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RescueAnswer {
    pub state: HostState,
    pub signed: Bundle,
    pub backup: Option<String>,
    pub health_problems: Vec<String>,
    pub notes: Vec<String>,
    /// What the user must do before the rescue can finish.
    pub left_to_do: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HostState {
    pub now: Timestamp,
    pub hardware_clock: Option<Timestamp>,
    pub is_control_plane: bool,
    pub inventory: Inventory,
    /// The API's URL in admin.conf.
    pub server: Option<String>,
    /// Why the host cannot be rescued.
    pub problems: Vec<String>,
    pub unfinished: Option<Unfinished>,
}

/// `unfinished.json`. Once the files are replaced, only this shows that a rescue was cut off.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Unfinished {
    pub backup: String,
    pub restart_servers: bool,
    pub restart_pods: bool,
}
