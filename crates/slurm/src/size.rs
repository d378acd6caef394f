//! Prints sizes in Slurm's notation.

/// Formats a size in the largest unit in which it is a multiple of one half: `200M`, `4G`, `1.50G`.
pub fn format_size(bytes: u64) -> String {
    let mut count = bytes.div_ceil(1 << 20) as f64;
    let mut units = "MGTP";
    while count >= 1024.0 && count % 512.0 == 0.0 && units.len() > 1 {
        count /= 1024.0;
        units = &units[1..];
    }
    format!("{count:.*}{}", if count.fract() == 0.0 { 0 } else { 2 }, &units[..1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_printed_as_slurm_prints_them() {
        let sizes = [200, 1500, 1536, 4096].map(|mib| format_size(mib << 20));
        assert_eq!(sizes, ["200M", "1500M", "1.50G", "4G"]);
    }
}
