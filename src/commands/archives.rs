//! `import` and `export`: the files of a ClusterCockpit job archive.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anthill_collector::clustercockpit::{self, ArchiveError, Clusters};
use anthill_protocol::Name;
use anthill_protocol::disk::At;
use anthill_protocol::import::{Imported, ImportedJob};
use anthill_protocol::request::{Refusal, Request};
use anthill_protocol::search::JobFilter;
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::view::JobView;
use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::client::Client;
use crate::output::{self, Format, note};
use crate::progress;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// A job is four folders down, which leaves room for a few around the archive.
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
        note(format_args!("Not searching {}, which is {MAX_DEPTH} folders down.", dir.display()));
    }
    Ok(())
}

/// The first of the files that exists, or null.
fn load(mut paths: impl Iterator<Item = PathBuf>) -> Result<Value> {
    let Some(path) = paths.find(|path| path.is_file()) else { return Ok(Value::Null) };
    let open = || -> io::Result<Box<dyn Read>> {
        let file = File::open(&path)?;
        let is_packed = path.extension().is_some_and(|ending| ending == "gz");
        Ok(if is_packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
    };
    // It is measured first, so that refusing it takes no memory.
    let length = open().and_then(|file| io::copy(&mut file.take(MAX_FILE_BYTES), &mut io::sink()));
    let limit = format_size(MAX_FILE_BYTES);
    ensure!(length.at(&path)? < MAX_FILE_BYTES, "{} is over {limit}", path.display());
    let text = open().and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES))).at(&path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not JSON", path.display()))
}

fn read(dir: &Path) -> Result<ImportedJob> {
    let meta = load([dir.join("meta.json")].into_iter())?;
    let data = load(["data.json.gz", "data.json"].into_iter().map(|name| dir.join(name)))?;
    let cluster =
        load(dir.canonicalize()?.ancestors().take(4).map(|above| above.join("cluster.json")))?;
    Ok(clustercockpit::read(&meta, &data, &cluster)?)
}

/// One job that cannot be read does not stop the rest.
pub(super) async fn import(client: &Client, dir: &Path, format: Format) -> Result<()> {
    let (mut dirs, mut rows, mut failures) = (Vec::new(), Vec::new(), 0_u64);
    let mut uncounted = 0;
    find_jobs(dir, 0, &mut dirs)?;
    ensure!(!dirs.is_empty(), "there is no meta.json in or beneath {}", dir.display());
    for dir in progress::over("Importing", dirs) {
        let imported = async {
            let job = read(&dir)?;
            let origin = job.origin.clone();
            uncounted += u64::from(job.nodes.iter().all(|(_, cpus)| *cpus == 0));
            anyhow::Ok((client.ask::<Imported>(Request::Import(vec![job])).await?, origin))
        };
        match imported.await {
            Ok((Imported { id, is_new }, origin)) => rows.push((
                json!({"id": id, "cluster": origin.cluster, "job": origin.job, "is_new": is_new}),
                vec![
                    id.to_string(),
                    origin.cluster,
                    origin.job.to_string(),
                    if is_new { "imported" } else { "already there" }.into(),
                ],
            )),
            Err(error)
                if error.downcast_ref().is_some_and(|why| !matches!(why, Refusal::Invalid(_))) =>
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
    if uncounted > 0 {
        let jobs = format_count(uncounted, "job");
        note(format_args!(
            "The archive gives no CPUs for {jobs}, so usage has no core-hours for that."
        ));
    }
    if failures > 0 {
        bail!("{} could not be imported", format_count(failures, "job"));
    }
    Ok(())
}

fn store(path: &Path, content: &Value) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    if path.extension().is_some_and(|ending| ending == "gz") {
        let mut packed = GzEncoder::new(&mut file, Compression::default());
        packed.write_all(&serde_json::to_vec(content)?).and_then(|()| packed.try_finish())?;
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
    let (mut clusters, mut count) = (Clusters::default(), 0_u64);
    fs::create_dir_all(dir).at(dir)?;
    for listed in progress::over("Exporting", client.jobs(JobFilter { all: true, ..filter }).await?)
    {
        if listed.ended_at.is_none() || listed.nodes.is_empty() {
            continue;
        }
        let job: Box<JobView> = client.ask(Request::Job(listed.id)).await?;
        let series = client.ask(Request::Query(clustercockpit::export_query(&job))).await?;
        let script: Option<String> = client.ask(Request::Script(job.id)).await.ok();
        let Some(files) = clustercockpit::write(&job, series, script.as_deref(), cluster.as_str())
        else {
            continue;
        };
        let folder = dir.join(PathBuf::from_iter(&files.folder));
        fs::create_dir_all(&folder).at(&folder)?;
        store(&folder.join("data.json.gz"), &files.data)
            .and_then(|()| store(&folder.join("meta.json"), &files.meta))
            .at(&folder)?;
        clusters.note(&job, &files);
        count += 1;
    }
    // A site's own description says more than ours can.
    let descriptions = clusters
        .descriptions()
        .map(|(folder, content)| (dir.join(folder).join("cluster.json"), content));
    for (path, content) in
        descriptions.chain([(dir.join("version.txt"), json!(3))]).filter(|(path, _)| !path.exists())
    {
        store(&path, &content).at(&path)?;
    }
    note(format_args!("Wrote {} to {}", format_count(count, "job"), dir.display()));
    Ok(())
}
