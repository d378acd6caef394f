//! Reads the counts of NFS requests, as a client and as a server.

use std::path::Path;

use super::{GroupWriter, parse};

/// Each version's procedures after `Null`, in the kernel's order.
const VERSION_2: &str = "GetAttr SetAttr Root Lookup ReadLink Read WrCache Write Create Remove \
    Rename Link SymLink MkDir RmDir ReadDir FsStat";
const VERSION_3: &str = "GetAttr SetAttr Lookup Access ReadLink Read Write Create MkDir SymLink \
    MkNod Remove RmDir Rename Link ReadDir ReadDirPlus FsStat FsInfo PathConf Commit";
const VERSION_4_CLIENT: &str = "Read Write Commit Open OpenConfirm OpenNoattr OpenDowngrade Close \
    Setattr FsInfo Renew SetClientID SetClientIDConfirm Lock Lockt Locku Access Getattr Lookup \
    LookupRoot Remove Rename Link Symlink Create Pathconf StatFs ReadLink ReadDir ServerCaps \
    DelegReturn GetACL SetACL FsLocations ReleaseLockowner Secinfo FsidPresent ExchangeID \
    CreateSession DestroySession Sequence GetLeaseTime ReclaimComplete LayoutGet GetDeviceInfo \
    LayoutCommit LayoutReturn SecinfoNoName TestStateID FreeStateID GetDeviceList \
    BindConnToSession DestroyClientID Seek Allocate DeAllocate LayoutStats Clone";
const VERSION_4_SERVER: &str = "_ _ Access Close Commit Create DelegPurge DelegReturn GetAttr \
    GetFH Link Lock Lockt Locku Lookup LookupRoot Nverify Open OpenAttr OpenConfirm OpenDgrd PutFH \
    _ _ Read ReadDir ReadLink Remove Rename Renew RestoreFH SaveFH SecInfo SetAttr SetClientID \
    SetClientIDConfirm Verify Write RelLockOwner";

/// Writes the counts of each version's procedures, given the version's line and names.
fn requests(metric: &str, text: &str, versions: [(&str, &str); 3], out: &mut GroupWriter) {
    for (proto, (key, names)) in ["2", "3", "4"].into_iter().zip(versions) {
        // A line begins with its number of counts.
        let mut parts = parse::line_after(text, key).splitn(3, ' ').skip(1);
        let null = parts.next().filter(|_| metric.starts_with("nfs_")).map(|it| ("Null", it));
        let others = parse::columns(names, parts.next().unwrap_or_default());
        for (method, count) in null.into_iter().chain(others) {
            out.put(metric, &[("proto", proto), ("method", method)], count.parse().ok());
        }
    }
}

/// Writes the client's series from the text of `/proc/net/rpc/nfs`.
pub(crate) fn put_client(text: &str, out: &mut GroupWriter) {
    let net = parse::line_after(text, "net");
    for (protocol, count) in parse::columns("_ udp tcp", net) {
        out.put("nfs_packets_total", &[("protocol", protocol)], count.parse().ok());
    }
    let names = "rpcs rpc_retransmissions rpc_authentication_refreshes";
    let calls = parse::columns(names, parse::line_after(text, "rpc"));
    for (name, count) in parse::columns("_ _ _ connections", net).chain(calls) {
        out.put(format_args!("nfs_{name}_total"), &[], count.parse().ok());
    }
    let versions = [("proc2", VERSION_2), ("proc3", VERSION_3), ("proc4", VERSION_4_CLIENT)];
    requests("nfs_requests_total", text, versions, out);
}

pub(super) fn server(root: &Path, out: &mut GroupWriter) {
    let text = parse::text_in(root.join("proc/net/rpc/nfsd"));
    let columns = |key, names| parse::columns(names, parse::line_after(&text, key));
    for (key, names) in [
        ("rc", "reply_cache_hits_total reply_cache_misses_total reply_cache_nocache_total"),
        ("fh", "file_handles_stale_total"),
        ("io", "disk_bytes_read_total disk_bytes_written_total"),
        ("th", "server_threads"),
        ("ra", "read_ahead_cache_size_blocks _ _ _ _ _ _ _ _ _ _ read_ahead_cache_not_found_total"),
        ("net", "_ _ _ connections_total"),
        ("rpc", "server_rpcs_total"),
    ] {
        for (name, count) in columns(key, names) {
            out.put(format_args!("nfsd_{name}"), &[], count.parse().ok());
        }
    }
    for (name, label, key, values) in [
        ("nfsd_packets_total", "proto", "net", "_ udp tcp"),
        ("nfsd_rpc_errors_total", "error", "rpc", "_ _ fmt auth cInt"),
    ] {
        for (value, count) in columns(key, values) {
            out.put(name, &[(label, value)], count.parse().ok());
        }
    }
    let versions = [("proc2", VERSION_2), ("proc3", VERSION_3), ("proc4ops", VERSION_4_SERVER)];
    requests("nfsd_requests_total", &text, versions, out);
    let delegated = parse::line_after(&text, "wdeleg_getattr").parse().ok();
    out.put("nfsd_requests_total", &[("proto", "4"), ("method", "WdelegGetattr")], delegated);
}
