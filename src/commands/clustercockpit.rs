//! The `import clustercockpit` and `export clustercockpit` commands, which read and write the files
//! of a ClusterCockpit job archive.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note};
use anthill_client::terminal::progress;
use anthill_formats::clustercockpit::{self, ArchiveError, ClusterDescriptions};
use anthill_protocol::Name;
use anthill_protocol::api::import::{ImportOutcome, ImportedJob};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::rpc::request::{ApiError, Request};
use anthill_protocol::units::{format_count, format_size};
use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// How deep to search for jobs. A job is four directories below the archive's root, so this allows
/// a few more above the archive.
const MAX_DEPTH: u32 = 8;

fn find_jobs(dir: &Path, depth: u32, found: &mut Vec<PathBuf>) -> Result<()> {
    if dir.join("meta.json").is_file() {
        found.push(dir.into());
    } else if depth < MAX_DEPTH {
        let mut entries: Vec<PathBuf> = fs::read_dir(dir)
            .at(dir)?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<_>>()
            .at(dir)?;
        entries.sort();
        entries
            .iter()
            .filter(|path| path.is_dir())
            .try_for_each(|path| find_jobs(path, depth + 1, found))?;
    } else {
        note(format_args!(
            "Not searching {}, which is {MAX_DEPTH} directories down.",
            dir.display()
        ));
    }
    Ok(())
}

/// Parses the first of `paths` that exists as JSON, which may be gzipped. Returns null if none
/// exists.
fn load_json(mut paths: impl Iterator<Item = PathBuf>) -> Result<Value> {
    let Some(path) = paths.find(|path| path.is_file()) else { return Ok(Value::Null) };
    let open = || -> io::Result<Box<dyn Read>> {
        let file = File::open(&path)?;
        let is_gzipped = path.extension().is_some_and(|ending| ending == "gz");
        Ok(if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
    };
    // Measure the decompressed size first, so that rejecting an oversized file takes no memory.
    let length = open().and_then(|file| io::copy(&mut file.take(MAX_FILE_BYTES), &mut io::sink()));
    let limit = format_size(MAX_FILE_BYTES);
    ensure!(length.at(&path)? < MAX_FILE_BYTES, "{} is over {limit}", path.display());
    let text = open().and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES))).at(&path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not JSON", path.display()))
}

fn read_job(dir: &Path) -> Result<ImportedJob> {
    let meta = load_json([dir.join("meta.json")].into_iter())?;
    let data = load_json(["data.json.gz", "data.json"].into_iter().map(|name| dir.join(name)))?;
    let cluster =
        load_json(dir.canonicalize()?.ancestors().take(4).map(|above| above.join("cluster.json")))?;
    Ok(anthill_formats::clustercockpit::read(&meta, &data, &cluster)?)
}

/// Imports every job under `dir`. An unreadable job is reported and skipped.
pub(super) async fn import(client: &Client, dir: &Path, format: Format) -> Result<()> {
    let mut dirs = Vec::new();
    let mut rows = Vec::new();
    let mut failures = 0_u64;
    let mut without_cpus = 0;
    find_jobs(dir, 0, &mut dirs)?;
    ensure!(!dirs.is_empty(), "there is no meta.json in or beneath {}", dir.display());
    for dir in progress::iterate("Importing", dirs) {
        let imported = async {
            let job = read_job(&dir)?;
            let origin = job.origin.clone();
            without_cpus += u64::from(job.nodes.iter().all(|(_, cpus)| *cpus == 0));
            anyhow::Ok((client.request::<ImportOutcome>(Request::Import(vec![job])).await?, origin))
        };
        match imported.await {
            Ok((ImportOutcome { id, is_new }, origin)) => rows.push((
                json!({"id": id, "cluster": origin.cluster, "job": origin.job, "is_new": is_new}),
                vec![
                    id.to_string(),
                    origin.cluster,
                    origin.job.to_string(),
                    if is_new { "imported" } else { "already there" }.into(),
                ],
            )),
            Err(error)
                if error.downcast_ref().is_some_and(|why| !matches!(why, ApiError::Invalid(_))) =>
            {
                return Err(error);
            }
            Err(error) => {
                note(format_args!("anthill: skipped {}: {error:#}", dir.display()));
                failures +=
                    u64::from(!matches!(error.downcast_ref(), Some(ArchiveError::Unfinished)));
            }
        }
    }
    output::rows(format, "id cluster job is_new", "ID CLUSTER JOB RESULT", rows.into_iter())?;
    if without_cpus > 0 {
        let jobs = format_count(without_cpus, "job");
        note(format_args!(
            "The archive gives no CPUs for {jobs}, so usage has no core-hours for those jobs."
        ));
    }
    if failures > 0 {
        bail!("{} could not be imported", format_count(failures, "job"));
    }
    Ok(())
}

fn write_json(path: &Path, content: &Value) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    if path.extension().is_some_and(|ending| ending == "gz") {
        let mut encoder = GzEncoder::new(&mut file, Compression::default());
        encoder.write_all(&serde_json::to_vec(content)?).and_then(|()| encoder.try_finish())?;
    } else {
        serde_json::to_writer_pretty(&mut file, content)?;
    }
    file.flush()
}

pub(super) async fn export(
    client: &Client,
    dir: &Path,
    cluster: &Name,
    filter: JobFilter,
) -> Result<()> {
    let mut clusters = ClusterDescriptions::default();
    let mut count = 0_u64;
    fs::create_dir_all(dir).at(dir)?;
    for listed in
        progress::iterate("Exporting", client.jobs(JobFilter { all: true, ..filter }).await?)
    {
        if listed.ended_at.is_none() || listed.nodes.is_empty() {
            continue;
        }
        let job: Box<JobView> = client.request(Request::Job(listed.id)).await?;
        let series = client.request(Request::Query(clustercockpit::export_query(&job))).await?;
        let script: Option<String> = client.request(Request::Script(job.id)).await.ok();
        let Some(files) = anthill_formats::clustercockpit::write(
            &job,
            series,
            script.as_deref(),
            cluster.as_str(),
        ) else {
            continue;
        };
        let job_dir = dir.join(PathBuf::from_iter(&files.dir));
        fs::create_dir_all(&job_dir).at(&job_dir)?;
        write_json(&job_dir.join("data.json.gz"), &files.data)
            .and_then(|()| write_json(&job_dir.join("meta.json"), &files.meta))
            .at(&job_dir)?;
        clusters.add(&job, &files);
        count += 1;
    }
    // Never overwrite an existing description of a cluster, since one that the site wrote has more
    // detail than a generated one.
    let descriptions = clusters
        .descriptions()
        .map(|(job_dir, content)| (dir.join(job_dir).join("cluster.json"), content));
    for (path, content) in
        descriptions.chain([(dir.join("version.txt"), json!(3))]).filter(|(path, _)| !path.exists())
    {
        write_json(&path, &content).at(&path)?;
    }
    note(format_args!("Wrote {} to {}", format_count(count, "job"), dir.display()));
    Ok(())
}
