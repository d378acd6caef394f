//! `reserve`, `reservations` and `reservation`.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};

use anthill_protocol::request::Request;
use anthill_protocol::reservation::{Extent, Rebooking, Repeat, ReservationView, Wish, clock_time};
use anthill_protocol::rules::RulesView;
use anthill_protocol::status::Status;
use anthill_protocol::units::{format_count, parse_instant, parse_zone};
use anthill_protocol::view::{MachineState, NodeView};
use anthill_protocol::{RandomId, User};
use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use nix::unistd;

use crate::cli::job::JobOptions;
use crate::cli::reservations::{CalendarCommand, Change, Listing, Reserve, Stretch};
use crate::client::Client;
use crate::output::{self, Format, note, or_dash};

const CSV_COLUMNS: &str = "id series name holder users group state reason from until whole_nodes \
    maintenance allocation used url displaced";

pub(crate) async fn calendar(
    command: CalendarCommand,
    format: Format,
    client: &Client,
) -> Result<()> {
    match command {
        CalendarCommand::Reserve(options) => reserve(client, *options, format).await,
        CalendarCommand::Reservations(options) => list(client, options, format).await,
        CalendarCommand::Reservation(change) => rebook(client, change, format).await,
    }
}

/// A time with no day is on that of `near`, and so is the start of a `+`.
fn read(name: &str, text: &str, near: &ZonedDateTime) -> Result<Timestamp> {
    let has_day =
        text.trim().to_lowercase().trim_end_matches(['a', 'p', 'm']).contains(char::is_alphabetic);
    let now = Timestamp::now().to_zoned_datetime(near.time_zone().clone());
    let base = if has_day && !text.starts_with(['+', '-']) { &now } else { near };
    parse_instant(text, base).with_context(|| format!("--{name} cannot be {text:.100?}"))
}

/// A time that comes before the start's is on the next day.
fn read_end(text: &str, from: &ZonedDateTime) -> Result<Timestamp> {
    match read("until", text, from)? {
        until if until <= from.timestamp() => read("until", text, &from.tomorrow()?),
        until => Ok(until),
    }
}

fn periods(options: &Reserve) -> Result<Vec<(Timestamp, Timestamp)>> {
    let zone = parse_zone(options.zone.as_deref())?;
    let now = Timestamp::now().to_zoned_datetime(zone.clone());
    let from = read("at", &options.at, &now)?;
    let until = match &options.until {
        Some(text) => read_end(text, &from.to_zoned_datetime(zone.clone()))?,
        None => from.checked_add(SignedDuration::from_secs(options.seconds.unwrap_or(0) as i64))?,
    };
    let Some(every) = options.repeat else { return Ok(vec![(from, until)]) };
    let last = options.last.as_ref().map(|text| read("last", text, &now)).transpose()?;
    let last = last.map(|day| day.to_zoned_datetime(zone.clone()).end_of_day()).transpose()?;
    let until_day = last.map(|end| end.timestamp());
    let repeat =
        Repeat { every, times: options.times, until: until_day, zone: options.zone.clone() };
    repeat.periods((from, until)).map_err(anyhow::Error::msg)
}

/// A misspelt name would leave someone an intruder.
fn known_user(name: &str) -> Result<User> {
    let user =
        unistd::User::from_name(name)?.with_context(|| format!("there is no user {name:.70}"))?;
    Ok(User { name: user.name, uid: user.uid.as_raw() })
}

async fn reserve(client: &Client, options: Reserve, format: Format) -> Result<()> {
    let periods = periods(&options)?;
    let Reserve {
        name, nodes, on, features, cpus, mem, gpus, users, mut group, maintenance, ..
    } = options;
    let users = users.iter().flatten().map(|name| Ok(known_user(name)?.name));
    let mut users: BTreeSet<String> = users.collect::<Result<_>>()?;
    if let Some(name) = group.take() {
        let (view, account): (Box<RulesView>, _) =
            (client.ask(Request::Rules).await?, name.to_ascii_lowercase());
        if view.rules.accounts.contains_key(&account) {
            group = Some(account);
        } else {
            let members =
                unistd::Group::from_name(&name)?.map(|it| it.mem).filter(|all| !all.is_empty());
            let members = members.with_context(|| {
                format!("{name:.70} is neither an account nor a Unix group that lists its members")
            })?;
            // A group often goes on listing people whose accounts are gone.
            for member in members {
                if unistd::User::from_name(&member)?.is_some() {
                    users.insert(member);
                } else {
                    note(format_args!(
                        "Leaving out {member:.70}, who is in the group but has no account."
                    ));
                }
            }
        }
    }
    let (on, features) = (on.into_iter().flatten().collect(), features.into_iter().collect());
    let extent = Extent { nodes, on, features, cpus, memory_bytes: mem, gpus };
    let wish = Wish { name, periods, extent, users, group, is_maintenance: maintenance };
    let all: Vec<ReservationView> =
        client.ask(Request::Reserve { id: RandomId::generate(), wish: wish.into() }).await?;
    let (first, last) = all.first().zip(all.last()).context("nothing was booked")?;
    if let Some(cluster) =
        client.local().filter(|cluster| cluster.is_borrowed() && cluster.is_ours())
    {
        let _turn = cluster.take_turn()?;
        cluster.keep();
    }
    let nodes: Vec<NodeView> = client.ask(Request::Nodes).await.unwrap_or_default();
    let is_ours =
        |node: &&NodeView| !maintenance && first.allocation.iter().any(|it| it.node == node.name);
    for node in nodes.iter().filter(is_ours).filter(|node| node.state != MachineState::Up).take(3) {
        note(format_args!("anthill: warning: {} is {} at present", node.name, node.state));
    }
    all.iter().for_each(tell_displaced);
    if std::io::stdout().is_terminal() {
        note(format_args!("Booked {}.", gist(first)));
        if all.len() > 1 {
            let times = format_count(all.len() as u64, "time");
            note(format_args!(
                "It takes place {times}, lastly as {} from {}.",
                last.id,
                clock_time(last.from)
            ));
        }
    }
    match format {
        Format::Table => output::single(format, "id", first.id),
        _ => print(&all, format),
    }
}

fn tell_displaced(maintenance: &ReservationView) {
    for displaced in &maintenance.displaced {
        note(format_args!("For {}, {displaced}.", maintenance.id));
    }
}

fn gist(one: &ReservationView) -> String {
    let (from, until) = (clock_time(one.from), clock_time(one.until));
    format!("{} ({}) from {from} to {until}, for {}", one.nodes(), one.size(), one.people())
}

fn print(all: &[ReservationView], format: Format) -> Result<()> {
    let line = |one: &ReservationView| {
        let notes =
            one.reason.iter().cloned().chain(one.intrusions.iter().map(ToString::to_string));
        vec![
            one.id.to_string(),
            format!("{:.40}", one.name),
            one.people(),
            one.state.to_string(),
            clock_time(one.from),
            clock_time(one.until),
            one.nodes(),
            one.size(),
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
    Listing { all, user, feed, ics }: Listing,
    format: Format,
) -> Result<()> {
    if feed {
        let link: String = client.ask(Request::Feed).await?;
        return output::single(format, "url", anthill_web::files::feed_of(&link, user.as_deref()));
    }
    let from = if all { Timestamp::MIN } else { Timestamp::now() };
    let mut found: Vec<ReservationView> =
        client.ask(Request::Reservations(from..Timestamp::MAX)).await?;
    found.retain(|one| {
        (all || !one.state.is_over()) && user.as_ref().is_none_or(|user| one.is_for(user))
    });
    if ics {
        let cluster = client.ask::<Status>(Request::Status).await?.cluster;
        return Ok(std::io::stdout()
            .write_all(anthill_web::files::icalendar(&cluster, &found).as_bytes())?);
    }
    print(&found, format)
}

async fn rebook(client: &Client, change: Change, format: Format) -> Result<()> {
    let signed = |seconds: u64| seconds.min(i64::MAX as u64) as i64;
    let (of, change) = match change {
        Change::Show(of) => return show(&client.ask(Request::Reservation(of.id)).await?, format),
        Change::Extend(Stretch { of, seconds }) => (of, Rebooking::Stretch(signed(seconds))),
        Change::Shorten(Stretch { of, seconds }) => (of, Rebooking::Stretch(-signed(seconds))),
        Change::Move { of, at, until, on, zone } => {
            let old: ReservationView = client.ask(Request::Reservation(of.id)).await?;
            let zone = parse_zone(zone.as_deref())?;
            let local = |at: Timestamp| at.to_zoned_datetime(zone.clone());
            let from = at.map(|text| read("at", &text, &local(old.from))).transpose()?;
            let until = until.map(|text| read_end(&text, &local(from.unwrap_or(old.from))));
            (of, Rebooking::Move { from, until: until.transpose()?, on: on.unwrap_or_default() })
        }
        Change::HandOver { of, user, onward } => {
            (of, Rebooking::HandOver { to: known_user(&user)?, onward })
        }
        Change::Release { of, onward } => (of, Rebooking::Release { onward }),
    };
    let request = Request::Rebook { id: RandomId::generate(), reservation: of.id, change };
    let one: ReservationView = client.ask(request).await?;
    if !one.state.is_over() {
        tell_displaced(&one);
    }
    match format {
        Format::Table if one.state.is_over() => note(format_args!("Released {}.", one.id)),
        Format::Table => note(format_args!("{} now has {}.", one.id, gist(&one))),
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
        ("From", clock_time(one.from)),
        ("Until", clock_time(one.until)),
        ("Nodes", format!("{} ({})", one.nodes(), one.size())),
        ("Repeat of", or_dash(one.series)),
        ("Profile", or_dash(one.url.as_ref())),
    ];
    let trespasses = one
        .intrusions
        .iter()
        .map(|it| ("Trespass", format!("{it}, from {}", clock_time(it.since))));
    let displaced = one.displaced.iter().map(|it| ("Displaces", it.to_string()));
    let rows = rows
        .into_iter()
        .chain(displaced)
        .chain(trespasses)
        .map(|(name, value)| vec![name.into(), value]);
    match format {
        Format::Json => output::json(one),
        Format::Csv => output::csv(CSV_COLUMNS, [one]),
        Format::Table => output::aligned(std::io::stdout(), rows),
    }
}

/// A shell in a reservation that asks for no size gets all of it.
pub(super) async fn fill(client: &Client, options: &mut JobOptions) -> Result<()> {
    let JobOptions { nodes, tasks, cpus, gpus, on, .. } = &*options;
    let has_size = nodes.or(*tasks).or(*gpus).is_some() || cpus.is_some() || !on.is_empty();
    let Some(id) = options.reservation.filter(|_| !has_size) else { return Ok(()) };
    let ReservationView { allocation, .. } = client.ask(Request::Reservation(id)).await?;
    options.nodes = Some(allocation.len() as u32).filter(|&count| count > 1);
    options.cpus = allocation.iter().map(|berth| (berth.cpus, None)).min();
    options.gpus = allocation.iter().map(|berth| berth.gpus).min();
    options.on = vec![allocation.into_iter().map(|berth| berth.node).collect()];
    Ok(())
}
