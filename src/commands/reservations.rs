//! The `reserve`, `reservations` and `reservation` commands.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};

use anthill_client::client::Client;
use anthill_client::job::options::JobOptions;
use anthill_client::terminal::output::{self, Format, note, or_dash};
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::config::rules::RulesView;
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::reservation::{
    Repeat, ReservationRequest, ReservationResources, ReservationUpdate, ReservationView,
    format_local_time,
};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{
    format_count, format_name, own_zone_name, parse_instant, parse_zone,
};
use anthill_protocol::{RandomId, User};
use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use nix::unistd;

use crate::cli::reservations::{
    ListOptions, ReservationCommand, ReservationsCommand, Reserve, ResizeOptions,
};

const CSV_COLUMNS: &str = "id series name holder users group state reason from until whole_nodes \
    maintenance allocation used url displaced";

pub(crate) async fn reservations(
    command: ReservationsCommand,
    format: Format,
    client: &Client,
) -> Result<()> {
    match command {
        ReservationsCommand::Reserve(options) => reserve(client, *options, format).await,
        ReservationsCommand::Reservations(options) => list(client, options, format).await,
        ReservationsCommand::Reservation(change) => update(client, change, format).await,
    }
}

/// Parses the value of the option `name` as an instant. A time without a day falls on the day of
/// `near`, and an offset such as `+1h` counts from `near`.
fn parse_time(name: &str, text: &str, near: &ZonedDateTime) -> Result<Timestamp> {
    let has_day =
        text.trim().to_lowercase().trim_end_matches(['a', 'p', 'm']).contains(char::is_alphabetic);
    let now = Timestamp::now().to_zoned_datetime(near.time_zone().clone());
    let base = if has_day && !text.starts_with(['+', '-']) { &now } else { near };
    parse_instant(text, base).with_context(|| format!("--{name} cannot be {text:.100?}"))
}

/// Parses an end time. A time of day at or before the start falls on the next day.
fn parse_end(text: &str, from: &ZonedDateTime) -> Result<Timestamp> {
    match parse_time("until", text, from)? {
        until if until <= from.timestamp() => parse_time("until", text, &from.tomorrow()?),
        until => Ok(until),
    }
}

/// Returns the first period, and the rule by which it repeats.
fn schedule(options: &Reserve) -> Result<((Timestamp, Timestamp), Option<Repeat>)> {
    let zone = parse_zone(options.zone.as_deref())?;
    let now = Timestamp::now().to_zoned_datetime(zone.clone());
    let from = parse_time("at", &options.at, &now)?;
    let until = match &options.until {
        Some(text) => parse_end(text, &from.to_zoned_datetime(zone.clone()))?,
        None => from.checked_add(SignedDuration::from_secs(options.seconds.unwrap_or(0) as i64))?,
    };
    let Some(every) = options.repeat else { return Ok(((from, until), None)) };
    let last = options.last.as_ref().map(|text| parse_time("last", text, &now)).transpose()?;
    let last = last.map(|day| day.to_zoned_datetime(zone.clone()).end_of_day()).transpose()?;
    let until_day = last.map(|end| end.timestamp());
    // The collector suggests other starts by this rule, and its own zone may differ.
    let zone = options.zone.clone().or_else(own_zone_name);
    Ok(((from, until), Some(Repeat { every, times: options.times, until: until_day, zone })))
}

/// Looks up a user, and fails if there is none. A misspelt name would make the intended user an
/// intruder.
fn known_user(name: &str) -> Result<User> {
    let user =
        unistd::User::from_name(name)?.with_context(|| format!("there is no user {name:.70}"))?;
    Ok(User { name: user.name, uid: user.uid.as_raw() })
}

async fn reserve(client: &Client, options: Reserve, format: Format) -> Result<()> {
    let (first, repeat) = schedule(&options)?;
    let periods = repeat.as_ref().map_or(Ok(vec![first]), |repeat| repeat.periods(first));
    let periods = periods.map_err(anyhow::Error::msg)?;
    let Reserve {
        name,
        nodes,
        on,
        features,
        cpus,
        all_cpus,
        mem,
        gpus,
        users,
        mut group,
        maintenance,
        ..
    } = options;
    let users = users.iter().flatten().map(|name| Ok(known_user(name)?.name));
    let mut users: BTreeSet<String> = users.collect::<Result<_>>()?;
    if let Some(name) = group.take() {
        let view: Box<RulesView> = client.request(Request::Rules).await?;
        let account = name.to_ascii_lowercase();
        if view.rules.accounts.contains_key(&account) {
            group = Some(account);
        } else {
            let members =
                unistd::Group::from_name(&name)?.map(|it| it.mem).filter(|all| !all.is_empty());
            let members = members.with_context(|| {
                format!("{name:.70} is neither an account nor a Unix group that lists its members")
            })?;
            // A group often still lists users whose accounts have been deleted.
            for member in members {
                if unistd::User::from_name(&member)?.is_some() {
                    users.insert(member);
                } else {
                    note(format_args!(
                        "Leaving out {member:.70}, who is in the group but has no Unix account."
                    ));
                }
            }
        }
    }
    let on = on.into_iter().flatten().collect();
    let features = features.into_iter().collect();
    let extent =
        ReservationResources { nodes, on, features, cpus, memory_bytes: mem, gpus, all_cpus };
    let request =
        ReservationRequest { name, periods, extent, users, group, is_maintenance: maintenance };
    let all: Vec<ReservationView> = client
        .request(Request::Reserve {
            id: RandomId::generate(),
            request: request.into(),
            repeat,
            may_start_late: false,
        })
        .await?;
    let (first, last) = all.first().zip(all.last()).context("nothing was booked")?;
    if let Some(cluster) =
        client.local().filter(|cluster| cluster.is_temporary() && cluster.is_ours())
    {
        let _lock = cluster.lock_lifecycle()?;
        cluster.make_persistent();
    }
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await.unwrap_or_default();
    let is_ours =
        |node: &&NodeView| !maintenance && first.allocation.iter().any(|it| it.node == node.name);
    for node in nodes.iter().filter(is_ours).filter(|node| node.state != MachineState::Up).take(3) {
        note(format_args!("anthill: warning: {} is {} at present", node.name, node.state));
    }
    for one in &all {
        note_displaced(one);
    }
    if std::io::stdout().is_terminal() {
        note(format_args!("Booked {}.", describe(first)));
        if all.len() > 1 {
            let times = format_count(all.len() as u64, "time");
            note(format_args!(
                "It takes place {times}; the last occurrence is {}, from {}.",
                last.id,
                format_local_time(last.from)
            ));
        }
    }
    match format {
        Format::Table => output::single(format, "id", first.id),
        _ => print(&all, format),
    }
}

fn note_displaced(maintenance: &ReservationView) {
    for displaced in &maintenance.displaced {
        note(format_args!("For {}, {displaced}.", maintenance.id));
    }
}

fn describe(one: &ReservationView) -> String {
    let from = format_local_time(one.from);
    let until = format_local_time(one.until);
    format!(
        "{} ({}) from {from} to {until}, for {}",
        one.nodes(),
        one.describe_size(),
        one.describe_users()
    )
}

fn print(all: &[ReservationView], format: Format) -> Result<()> {
    let line = |one: &ReservationView| {
        let giver = one.handed_over_by.iter().map(|user| format!("handed over by {user}"));
        let intrusions = one.intrusions.iter().map(ToString::to_string);
        let notes = giver.chain(one.reason.clone()).chain(intrusions);
        vec![
            one.id.to_string(),
            format_name(&one.name, 40),
            one.describe_users(),
            one.state.to_string(),
            format_local_time(one.from),
            format_local_time(one.until),
            one.nodes(),
            one.describe_size(),
            notes.collect::<Vec<_>>().join("; "),
        ]
    };
    match format {
        Format::Json => output::json(&all),
        Format::Csv => output::csv(CSV_COLUMNS, all),
        Format::Table => {
            output::table("ID NAME FOR STATE FROM UNTIL NODES SIZE NOTES", all.iter().map(line))
        }
    }
}

async fn list(
    client: &Client,
    ListOptions { all, user, feed, ics }: ListOptions,
    format: Format,
) -> Result<()> {
    if feed {
        let link: String = client.request(Request::Feed).await?;
        return output::single(
            format,
            "url",
            anthill_formats::export::feed_url(&link, user.as_deref()),
        );
    }
    let from = if all { Timestamp::MIN } else { Timestamp::now() };
    let mut found: Vec<ReservationView> =
        client.request(Request::Reservations(from..Timestamp::MAX)).await?;
    found.retain(|one| {
        (all || !one.state.is_over()) && user.as_ref().is_none_or(|user| one.is_for(user))
    });
    if ics {
        let cluster = client.request::<Status>(Request::Status).await?.cluster;
        return Ok(std::io::stdout()
            .write_all(anthill_formats::export::icalendar(&cluster, &found).as_bytes())?);
    }
    print(&found, format)
}

/// Returns whether a person can answer a question. A script inherits its user's terminal, but only an
/// interactive shell gives each command a process group of its own.
fn is_typed_at_a_prompt() -> bool {
    std::io::stdin().is_terminal()
        && std::io::stderr().is_terminal()
        && unistd::getpgrp() == unistd::getpid()
}

/// Asks before a release that would stop jobs, and fails unless the user agrees.
fn confirm_release(one: &ReservationView) -> Result<()> {
    let Some(jobs) = one.jobs.as_ref().filter(|jobs| !jobs.running.is_empty()) else {
        return Ok(());
    };
    let count = format_count(jobs.running.len() as u64, "running job");
    let ids = output::list(&jobs.running);
    write!(std::io::stderr(), "Releasing {} stops {count}: {ids}. Release it? [y/N] ", one.id)?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "{} was not released", one.id);
    Ok(())
}

async fn update(client: &Client, change: ReservationCommand, format: Format) -> Result<()> {
    let signed = |seconds: u64| seconds.min(i64::MAX as u64) as i64;
    let mut if_sequence = None;
    let (of, change) = match change {
        ReservationCommand::Show(of) => {
            return show(&client.request(Request::Reservation(of.id)).await?, format);
        }
        ReservationCommand::Extend(ResizeOptions { of, seconds }) => {
            (of, ReservationUpdate::Stretch(signed(seconds)))
        }
        ReservationCommand::Shorten(ResizeOptions { of, seconds }) => {
            (of, ReservationUpdate::Stretch(-signed(seconds)))
        }
        ReservationCommand::Move { of, at, until, on, zone } => {
            let old: ReservationView = client.request(Request::Reservation(of.id)).await?;
            // The new times are worked out from the old ones, which must therefore still hold.
            if_sequence = Some(old.sequence);
            let zone = parse_zone(zone.as_deref())?;
            let local = |at: Timestamp| at.to_zoned_datetime(zone.clone());
            let from = at.map(|text| parse_time("at", &text, &local(old.from))).transpose()?;
            let until = until.map(|text| parse_end(&text, &local(from.unwrap_or(old.from))));
            (
                of,
                ReservationUpdate::Move {
                    from,
                    until: until.transpose()?,
                    on: on.unwrap_or_default(),
                },
            )
        }
        ReservationCommand::HandOver { of, user, onward } => {
            (of, ReservationUpdate::HandOver { to: known_user(&user)?, onward })
        }
        ReservationCommand::Release { of, onward, yes } => {
            if !yes && is_typed_at_a_prompt() {
                confirm_release(&client.request(Request::Reservation(of.id)).await?)?;
            }
            (of, ReservationUpdate::Release { onward })
        }
    };
    let request =
        Request::Rebook { id: RandomId::generate(), reservation: of.id, change, if_sequence };
    let one: ReservationView = client.request(request).await?;
    if !one.state.is_over() {
        note_displaced(&one);
    } else if let Some(jobs) = one.jobs.as_ref().filter(|jobs| !jobs.running.is_empty()) {
        note(format_args!("Stopping the jobs in it: {}.", output::list(&jobs.running)));
    }
    match format {
        Format::Table if one.state.is_over() => note(format_args!("Released {}.", one.id)),
        Format::Table => note(format_args!("{} now has {}.", one.id, describe(&one))),
        _ => show(&one, format)?,
    }
    Ok(())
}

fn show(one: &ReservationView, format: Format) -> Result<()> {
    let users: Vec<&str> =
        [&one.holder].into_iter().chain(&one.users).map(String::as_str).collect();
    let reason = one.reason.as_ref().map_or(String::new(), |why| format!(": {why}"));
    let rows = [
        ("Reservation", one.id.to_string()),
        ("Name", one.name.clone()),
        ("For", users.join(", ")),
        ("State", format!("{}{reason}", one.state)),
        ("From", format_local_time(one.from)),
        ("Until", format_local_time(one.until)),
        ("Nodes", format!("{} ({})", one.nodes(), one.describe_size())),
        ("Repeat of", or_dash(one.series)),
        ("Profile", or_dash(one.url.as_ref())),
    ];
    let violations = one
        .intrusions
        .iter()
        .map(|it| ("Violation", format!("{it}, from {}", format_local_time(it.since))));
    let displaced = one.displaced.iter().map(|it| ("Displaces", it.to_string()));
    let rows = rows
        .into_iter()
        .chain(displaced)
        .chain(violations)
        .map(|(name, value)| vec![name.into(), value]);
    match format {
        Format::Json => output::json(one),
        Format::Csv => output::csv(CSV_COLUMNS, [one]),
        Format::Table => output::aligned(std::io::stdout(), rows),
    }
}

/// Sizes a shell's job to fill its reservation, unless the options give a size.
pub(super) async fn fill_reservation(client: &Client, options: &mut JobOptions) -> Result<()> {
    let JobOptions { nodes, tasks, cpus, gpus, on, .. } = &*options;
    let has_size = nodes.is_some() || tasks.or(*gpus).is_some() || cpus.is_some() || !on.is_empty();
    let Some(id) = options.reservation.filter(|_| !has_size) else { return Ok(()) };
    let ReservationView { allocation, .. } = client.request(Request::Reservation(id)).await?;
    options.nodes =
        Some(allocation.len() as u32).filter(|&count| count > 1).map(NodeRange::exactly);
    options.cpus = allocation.iter().map(|share| (share.cpus, None)).min();
    options.gpus = allocation.iter().map(|share| share.gpus).min();
    options.on = vec![allocation.into_iter().map(|share| share.node).collect()];
    Ok(())
}
