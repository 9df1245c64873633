//! How much memory the node, the control groups around this process and `ulimit -v` let it have.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The files of one version of control groups.
struct Version {
    /// The second field of the group's line in `/proc/self/cgroup`.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// These lines of `memory.stat` count cached files, which the kernel drops when it needs room.
    file_cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        file_cache: ["active_file", "inactive_file"],
    },
    Version {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        file_cache: ["total_active_file", "total_inactive_file"],
    },
];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HostMemory {
    pub total: usize,
    pub available: usize,
}

/// Gives the host memory within the tightest of those limits, or zeros where `/proc` cannot be read.
pub fn measure() -> HostMemory {
    let mut memory = measure_under(Path::new("/")).unwrap_or_default();
    memory.available = memory.available.min(addresses_left().unwrap_or(usize::MAX));
    memory
}

fn addresses_left() -> Option<usize> {
    let limit = getrlimit(Resource::As).current? as usize;
    let used = field(&read_to_string("/proc/self/status").ok()?, "VmSize:")? << 10;
    Some(limit.saturating_sub(used))
}

fn measure_under(root: &Path) -> Option<HostMemory> {
    let node = read_to_string(root.join("proc/meminfo")).ok()?;
    let mut least = HostMemory {
        total: field(&node, "MemTotal:")? << 10,
        available: field(&node, "MemAvailable:")? << 10,
    };
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    for line in groups.lines() {
        let (controller, own) = line.split_once(':')?.1.split_once(":/")?;
        for version in VERSIONS.iter().filter(|it| it.controller == controller) {
            let measure = |group| measure_group(&root.join(version.mount).join(group), version);
            for group in Path::new(own).ancestors().filter_map(measure) {
                least.total = least.total.min(group.total);
                least.available = least.available.min(group.available);
            }
        }
    }
    Some(least)
}

/// Measures the control group in `folder`, or gives `None` if it has no limit.
fn measure_group(folder: &Path, version: &Version) -> Option<HostMemory> {
    let read = |name| read_to_string(folder.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<usize>().ok();
    let (total, usage) = (number(version.limit)?, number(version.usage)?);
    let statistics = read("memory.stat").unwrap_or_default();
    let cached = version.file_cache.iter();
    let cached: usize = cached.filter_map(|name| field(&statistics, name)).sum();
    let available = total.saturating_sub(usage.saturating_sub(cached));
    Some(HostMemory { total, available })
}

/// Gives the number on the line whose first word is `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| match words.next()? == name {
        true => words.next()?.parse().ok(),
        false => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure_with(files: &[(&str, &str)]) -> Option<(usize, usize)> {
        let root = tempfile::tempdir().unwrap();
        let node = ("proc/meminfo", "MemTotal: 100 kB\nMemAvailable:  60 kB\n");
        for (path, text) in files.iter().chain([&node]) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        measure_under(root.path()).map(|found| (found.total, found.available))
    }

    #[test]
    fn the_tightest_group_around_the_process_counts() {
        assert_eq!(measure_with(&[]), Some((102_400, 61_440)));
        let second_version = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "4000\n"),
            ("sys/fs/cgroup/job/memory.stat", "inactive_file 500\n"),
        ];
        assert_eq!(measure_with(&second_version), Some((5000, 1500)));
        let first_version = [
            ("proc/self/cgroup", "3:cpu:/other\n2:memory:/job\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(measure_with(&first_version), Some((7000, 6000)));
    }
}
