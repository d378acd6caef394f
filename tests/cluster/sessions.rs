//! Listing and revoking sessions and tokens, signing out, and what a page may change.

use anthill_protocol::User;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, succeeded};
use serde_json::Value;

use crate::privileges::{assert_refused, sign_in, token_of, with_token};

/// Waits until the user's list has a credential that is `wanted`, and returns its id.
#[track_caller]
fn listed_id(collector: &Cluster, options: &[&str], wanted: impl Fn(&Value) -> bool) -> String {
    let mut id = None;
    eventually("the credential is listed", || {
        let listed = collector.try_json(&[&["token", "list"], options].concat());
        let found = listed.as_array().into_iter().flatten().find(|one| wanted(one));
        id = found.map(|one| one["id"].as_str().unwrap().to_owned());
        id.is_some()
    });
    id.unwrap()
}

#[track_caller]
fn await_refusal_everywhere(site: &EnrolledCluster, header: &str) {
    for name in site.running('c') {
        let collector = site.on(&name);
        eventually("the credential is refused", || {
            collector.http("GET /sessions", header).0 == 401
        });
    }
}

#[test]
fn each_session_and_token_is_listed_and_can_be_revoked_through_any_collector() {
    let mut site = EnrolledCluster::new(3, 1);
    let [c1, c2, c3] = ["c1", "c2", "c3"].map(|name| site.on(name));
    let named = format!("Authorization: Bearer {}", c1.run("token --name <nightly>"));
    let (cookie, key) = sign_in(&c1, &c1.run("open --print"));
    let with_key = format!("{cookie}\r\n{key}");
    let token_id = listed_id(&c3, &[], |one| one["description"] == "<nightly>, made on c1");
    listed_id(&c2, &[], |one| one["id"] == token_id);
    let session_id = listed_id(&c2, &[], |one| one["kind"] == "session");
    let (_, page) = c2.http("GET /sessions", &cookie);
    assert!(page.contains(&token_id) && page.contains("This session"), "{page}");
    assert!(page.contains("nightly") && !page.contains("<nightly>"), "{page}");
    assert!(c1.run(&format!("token --name {}", "x".repeat(100))).len() > 100);
    c1.refuses(&format!("token --name {}", "x".repeat(101)), 1, "1 to 100 bytes");

    // Another user can neither see nor revoke them, and that user's page key is of no use.
    let other = token_of(&site, User { name: "other".into(), uid: 70_000 });
    let as_other = |command: &str| with_token(&c1, &other, command);
    assert!(!succeeded(as_other("token list")).contains(&token_id));
    assert_refused(as_other(&format!("token revoke {token_id}")), "has no session or token");
    assert_refused(as_other("token list --user someone"), "not an admin");
    let (_, others_key) = sign_in(&c1, &succeeded(as_other("open --print")));
    let revoke = format!("POST /api/v1/credentials/{token_id}/revoke");
    assert_eq!(c3.http(&revoke, &cookie).0, 403);
    let (status, refusal) = c3.http(&revoke, &format!("{cookie}\r\n{others_key}"));
    assert!(status == 403 && refusal.contains(r#""needs_sign_in":true"#), "{refusal}");
    assert_eq!(c3.http("GET /sessions", &named).0, 200);

    // A page may act on jobs and nodes, but not change the settings.
    for (request, status) in [
        ("POST /api/v1/jobs/1/cancel", 404),
        ("POST /api/v1/nodes/n1/drain", 202),
        ("PUT /api/v1/admins/other", 403),
        (&revoke, 202),
    ] {
        assert_eq!(c3.http(request, &with_key).0, status, "{request}");
    }
    await_refusal_everywhere(&site, &named);
    let others_id = listed_id(&c1, &["--user", "other"], |one| one["kind"] == "token");
    c1.run(&format!("token revoke {} --user other", others_id.to_uppercase()));
    await_refusal_everywhere(&site, &format!("Authorization: Bearer {other}"));

    assert_eq!(c2.http("POST /api/v1/sign-out", &cookie).0, 403);
    let (status, answer) =
        c2.http("POST /api/v1/sign-out", &format!("{cookie}\r\nX-Anthill-Key: none"));
    assert!(status == 204 && answer.contains("Max-Age=0"), "{answer}");
    await_refusal_everywhere(&site, &cookie);
    assert!(!c2.run("token list").contains(&session_id));

    // Without a quorum, users can still sign in, and signing out is completed later.
    site.kill("c2");
    site.kill("c3");
    site.await_status("c1", "the quorum is lost", |status| status["quorum"] == false);
    let [(cookie, _), (ended, key)] = [(); 2].map(|()| sign_in(&c1, &c1.run("open --print")));
    let (status, answer) = c1.http("POST /api/v1/sign-out", &format!("{ended}\r\n{key}"));
    assert!(status == 503 && answer.contains("Max-Age=0"), "{answer}");
    assert_eq!(c1.http("GET /sessions", &ended).0, 401);
    site.start("c2");
    site.await_status("c2", "the quorum is back", |status| status["quorum"] == true);
    await_refusal_everywhere(&site, &ended);
    eventually("the session is listed once it is used", || {
        c2.http("GET /api/v1/credentials", &cookie).1.contains(r#""is_current":true"#)
    });
}
