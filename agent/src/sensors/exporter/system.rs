//! Reads what the operating system is, and how full the kernel's tables are.

use std::path::Path;

use super::{GroupWriter, parse};

/// The fields of `os-release` that become labels, which are their names in lower case.
const OS_LABELS: &str = "build_id id id_like image_id image_version name pretty_name variant \
    variant_id version version_codename version_id";

pub(super) fn identity(root: &Path, out: &mut GroupWriter) {
    if let Ok(uname) = nix::sys::utsname::uname() {
        let fields = [
            ("sysname", uname.sysname()),
            ("nodename", uname.nodename()),
            ("release", uname.release()),
            ("version", uname.version()),
            ("machine", uname.machine()),
            ("domainname", uname.domainname()),
        ];
        let labels = fields.map(|(name, text)| (name, text.to_str().unwrap_or_default()));
        out.put("uname_info", &labels, Some(1));
    }
    let releases = ["etc/os-release", "usr/lib/os-release"].into_iter();
    let mut releases = releases.map(|path| parse::text_in(root.join(path)));
    if let Some(release) = releases.find(|text| !text.is_empty()) {
        os_release(&release, out);
    }
    let selinux = root.join("sys/fs/selinux/enforce");
    let is_enforcing = parse::number_in(selinux);
    out.put("selinux_enabled", &[], Some(is_enforcing.is_some().into()));
    out.put("selinux_current_mode", &[], is_enforcing);
}

fn os_release(text: &str, out: &mut GroupWriter) {
    let field = |label: &'static str| {
        let mut pairs = text.lines().filter_map(|line| line.split_once('='));
        let found = pairs.find(|(name, _)| name.eq_ignore_ascii_case(label));
        (label, found.map_or("", |(_, value)| value.trim().trim_matches(['"', '\''])))
    };
    out.put("os_info", &Vec::from_iter(OS_LABELS.split_ascii_whitespace().map(field)), Some(1));
    let major_and_minor = Vec::from_iter(field("version_id").1.split('.').take(2)).join(".");
    let thousandths = major_and_minor.parse::<f64>().ok().map(|n| (1000.0 * n).round() as i64);
    out.put_scaled(&"os_version", &["id", "id_like", "name"].map(field), thousandths, -3);
}

pub(super) fn tables(root: &Path, out: &mut GroupWriter) {
    let files = parse::text_in(root.join("proc/sys/fs/file-nr"));
    for (name, count) in parse::columns("filefd_allocated _ filefd_maximum", &files) {
        out.put(name, &[], count.parse().ok());
    }
    let entropy = [("available_bits", "entropy_avail", 0), ("pool_size_bits", "poolsize", 0)];
    out.put_files("entropy", &[], &root.join("proc/sys/kernel/random"), &entropy);
}
