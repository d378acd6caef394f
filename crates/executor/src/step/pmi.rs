//! A PMI-1 server, through which MPICH's ranks find each other. The protocol has lines of
//! `name=value` words, a key-value store and a barrier. Flux's RFC 13 describes it.

use std::collections::{BTreeSet, HashMap};

pub(super) const MAX_LINE_BYTES: usize = 4096;
const MAX_VALUE_BYTES: usize = 1024;
const MAX_KEYS_PER_RANK: usize = 256;

#[derive(Debug, PartialEq)]
pub(super) enum PmiResponse {
    /// Lines to send, each with the rank that it is for.
    Answers(Vec<(u32, String)>),
    Abort {
        exit_code: i32,
    },
}

pub(super) struct PmiServer {
    size: u32,
    name: String,
    store: HashMap<String, String>,
    at_barrier: BTreeSet<u32>,
    /// The ranks that have sent `init` but not yet `finalize`.
    active: BTreeSet<u32>,
}

impl PmiServer {
    /// Ranks are numbered node by node, and `tasks` has each node's count.
    pub(super) fn new(name: String, tasks: &[u32]) -> Self {
        let mut first = 0;
        let blocks = tasks.chunk_by(|a, b| a == b).map(|nodes| {
            first += nodes.len();
            format!(",({},{},{})", first - nodes.len(), nodes.len(), nodes[0])
        });
        // Omit the mapping if it is too long. MPICH then works out for itself which ranks share a
        // node.
        let mapping = Some(format!("(vector{})", blocks.collect::<String>()))
            .filter(|text| text.len() < MAX_VALUE_BYTES);
        let store =
            mapping.map(|mapping| ("PMI_process_mapping".into(), mapping)).into_iter().collect();
        Self {
            size: tasks.iter().sum(),
            name,
            store,
            at_barrier: BTreeSet::new(),
            active: BTreeSet::new(),
        }
    }

    pub(super) fn is_active(&self, rank: u32) -> bool {
        self.active.contains(&rank)
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.at_barrier.is_empty()
    }

    pub(super) fn handle_request(&mut self, rank: u32, line: &str) -> PmiResponse {
        // A value comes last, and may hold spaces.
        let (words, value) =
            line.trim_end_matches('\n').split_once(" value=").unwrap_or((line, ""));
        let field = |name: &str| {
            words.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        let key = field("key").unwrap_or_default();
        let answer = match field("cmd").unwrap_or_default() {
            "init" if field("pmi_version") == Some("1") => {
                self.active.insert(rank);
                "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0".into()
            }
            "init" => "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1".into(),
            "get_maxes" => {
                format!("cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_BYTES}")
            }
            "get_appnum" => "cmd=appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("cmd=universe_size rc=0 size={}", self.size),
            "get_my_kvsname" => format!("cmd=my_kvsname rc=0 kvsname={}", self.name),
            "put" if self.store.len() > MAX_KEYS_PER_RANK * self.size as usize => {
                "cmd=put_result rc=-1 msg=too_many_keys".into()
            }
            "put" => {
                self.store.insert(key.into(), value.into());
                "cmd=put_result rc=0 msg=success".into()
            }
            "get" => match self.store.get(key) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=-1 msg=no_such_key value=unknown".into(),
            },
            "barrier_in" => {
                self.at_barrier.insert(rank);
                let is_full = self.at_barrier.len() == self.size as usize;
                let released =
                    if is_full { std::mem::take(&mut self.at_barrier) } else { BTreeSet::new() };
                return PmiResponse::Answers(
                    released
                        .into_iter()
                        .map(|rank| (rank, "cmd=barrier_out rc=0\n".into()))
                        .collect(),
                );
            }
            "finalize" => {
                self.active.remove(&rank);
                "cmd=finalize_ack rc=0".into()
            }
            "abort" => {
                return PmiResponse::Abort {
                    exit_code: field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1),
                };
            }
            // A spawn request has many lines, and gets one answer at the end.
            "" if line.trim() != "endcmd" => return PmiResponse::Answers(Vec::new()),
            "" => "cmd=spawn_result rc=-1 msg=use_mpirun".into(),
            other => {
                format!("cmd={:.40}_result rc=-1 msg=use_mpirun", other.trim_end_matches("_name"))
            }
        };
        PmiResponse::Answers(vec![(rank, answer + "\n")])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_learn_the_layout_and_each_others_keys_after_the_barrier() {
        let mut pmi = PmiServer::new("step".into(), &[2, 2, 1]);
        let mut say = |rank, line: &str| match pmi.handle_request(rank, line) {
            PmiResponse::Answers(answers) => {
                answers.into_iter().map(|(_, line)| line).collect::<Vec<_>>()
            }
            abort => vec![format!("{abort:?}")],
        };
        assert!(
            say(0, "cmd=get kvsname=step key=PMI_process_mapping\n")[0]
                .ends_with("value=(vector,(0,2,2),(2,1,1))\n")
        );
        say(4, "cmd=put kvsname=step key=a value=b c=d\n");
        assert_eq!(
            [0, 1, 1, 2, 3, 4].map(|rank| say(rank, "cmd=barrier_in\n").len()),
            [0, 0, 0, 0, 0, 5]
        );
        assert!(say(0, "cmd=get kvsname=step key=a\n")[0].ends_with("value=b c=d\n"));
        assert!(say(0, "cmd=get kvsname=step key=z\n")[0].contains("rc=-1"));
        assert_eq!(say(1, "cmd=abort exitcode=7\n"), ["Abort { exit_code: 7 }"]);
    }

    #[test]
    fn fuzzed_requests_get_answers_of_one_line() {
        let seed = "cmd=init pmi_version=1\ncmd=put kvsname=s key=a value=1\ncmd=barrier_in\ncmd=get kvsname=s key=a\n\
                    cmd=abort exitcode=7\ncmd=finalize\n";
        anthill_fuzz::fuzz_text(&[seed], |text| {
            let mut pmi = PmiServer::new("s".into(), &[1]);
            text.split_inclusive('\n').fold(true, |is_good, line| {
                let PmiResponse::Answers(answers) = pmi.handle_request(0, line) else {
                    return is_good;
                };
                for (_, answer) in answers.iter() {
                    assert_eq!(answer.find('\n'), Some(answer.len() - 1));
                }
                is_good & answers.iter().all(|(_, answer)| answer.contains("rc=0"))
            })
        });
    }

    #[test]
    fn a_layout_too_long_for_a_value_is_left_out_and_the_store_is_bounded() {
        let mapping = |nodes: u32| {
            let uneven = Vec::from_iter((0..nodes).map(|node| 1 + node % 2));
            PmiServer::new("s".into(), &uneven).store.get("PMI_process_mapping").map(String::len)
        };
        assert_eq!([mapping(112), mapping(113)], [Some(1018), None]);

        let mut pmi = PmiServer::new("s".into(), &[2]);
        let stored = (0..600).filter(|key| {
            let answer = pmi.handle_request(0, &format!("cmd=put kvsname=s key={key} value=1\n"));
            format!("{answer:?}").contains("rc=0")
        });
        assert_eq!(stored.count(), 2 * MAX_KEYS_PER_RANK);
    }
}
