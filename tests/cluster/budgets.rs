//! Accounts' budgets and managers, and what other users see of the queue.

use anthill_protocol::User;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, current_user_name, eventually, named, number, succeeded,
};
use serde_json::{Value, json};

use crate::privileges::{assert_refused, token_of, with_token};

#[test]
fn a_budget_makes_jobs_wait_refuses_reservations_and_stops_a_job_with_no_time_limit() {
    let cluster = Cluster::start();
    cluster.refuses("account set default --budget lots", 2, "write a number");
    cluster.refuses("account set default --gpu-weight 2", 1, "give it one with --budget");
    cluster.run("account set default --budget 0.5");
    let id = cluster.submit(&["--time", "1h"], "true");
    eventually("the job waits for its budget", || cluster.job(&id)["waits_for_budget"] == true);
    assert!(cluster.run("jobs").contains("whole budget"));
    assert_eq!(cluster.run_slurm("squeue -h -o %r"), "AssocGrpCPUMinutesLimit");
    cluster.refuses("reserve --at +1h --for 1h --nodes 1 --cpus 1", 1, "cannot cover");

    let booking = cluster.run("reserve --at +5h --for 15m --nodes 1 --cpus 1");
    let budgets: Value = serde_json::from_str(&cluster.get("/api/v1/budgets")).unwrap();
    assert_eq!(budgets, cluster.json(&["budgets"]));
    assert_eq!(budgets[0]["committed_cpu_hours"], 0.25);
    assert_eq!(named(&cluster.json(&["account"]), "default")["balance_cpu_hours"], 0.25);
    assert!(cluster.get("/budgets").contains(">0.25<"));
    cluster.ok(&["reservation", "release", &booking]);

    cluster.run("account set default --budget 1");
    assert_eq!(cluster.finished(&id)["state"], "completed");
    let endless = cluster.submit(&[], "sleep 600");
    cluster.await_state(&endless, "running");
    cluster.run("account set default --budget 0");
    let job = cluster.finished(&endless);
    assert_eq!([&job["state"], &job["reason"]], ["timeout", "its account's budget ran out"]);
    assert!(number(&cluster.json(&["budgets"])[0]["balance_cpu_hours"]) <= 0.0);
}

#[test]
fn a_manager_sees_and_cancels_the_accounts_jobs_and_others_see_only_their_outline() {
    let site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let n1 = site.on("n1");
    let owner = current_user_name();
    let token = |name: &str, uid| token_of(&site, User { name: name.into(), uid });
    let boss = token("lab-boss", 70_000);
    let namesake = token("lab-boss", 70_001);
    let stranger = token("stranger", 70_002);
    // The collector's user directory does not have the manager, so this job supplies the uid.
    let own = succeeded(with_token(&n1, &boss, "submit --hold -- true"));
    succeeded(with_token(&n1, &boss, &format!("cancel {}", own.trim())));
    c1.refuses("account set lab --managers lab-bos", 1, "there is no user lab-bos");
    c1.run(&format!("account set lab --users {owner} --managers lab-boss"));

    let script = "echo secret-output";
    let with_step = format!("'{}' run --name secret-step {script}", Cluster::binary());
    let done = n1.submit(&["--name", "lab-name"], &with_step);
    assert_eq!(n1.finished(&done)["steps"][0]["name"], "secret-step");
    let array = n1.submit(&["--name", "lab-name", "--hold", "--array", "1-2"], script);
    let outside = n1.submit(&["--name", "secret-name", "--hold", "--account", "default"], script);

    let lists = ["jobs --all --json", "top --json", "usage --by job --json"];
    let pages = ["/queue", "/jobs", "/api/v1/jobs?all=true", "/usage?by=job", "/metrics"];
    let seen_by = |token: &str| {
        let bearer = format!("Authorization: Bearer {token}");
        let pages = pages.map(|path| {
            let (status, page) = c1.http(&format!("GET {path}"), &bearer);
            assert_eq!(status, 200, "{page}");
            page
        });
        lists.map(|list| succeeded(with_token(&n1, token, list))).concat() + pages.concat().as_str()
    };
    let listed = |token: &str, options: &str| -> Vec<Value> {
        let jobs = succeeded(with_token(&n1, token, &format!("jobs {options}--json")));
        serde_json::from_str(&jobs).unwrap()
    };
    for token in [&stranger, &namesake] {
        let seen = seen_by(token);
        assert!(!seen.contains("secret-") && !seen.contains("lab-name"), "{seen}");
        let queue = listed(token, "--all ");
        assert_eq!(queue.len(), 3, "{queue:?}");
        for job in queue {
            assert_eq!([&job["user"], &job["reason"]], [&json!(owner), &json!("held")]);
            assert_eq!(job["is_private"], true);
        }
        assert!(listed(token, "--name lab ").is_empty());
        assert_refused(with_token(&n1, token, &format!("job {outside}")), "shows its outline");
        assert_refused(with_token(&n1, token, &format!("cancel {array}")), "there is no job");
        let change = with_token(&n1, token, "account set lab --users stranger");
        assert_refused(change, "is not a");
    }
    let squeue = format!("squeue -h -o '%i %j'; squeue -h -o %i -j {array}_2");
    let shown =
        succeeded(n1.slurm_shell(&squeue).env("ANTHILL_TOKEN", &stranger).output().unwrap());
    assert_eq!(shown, format!("{array}_[1-2] private\n{outside} private\n{array}_2\n"));

    let mut scontrol = n1.slurm_shell(&format!("scontrol show job {outside}"));
    let shown = succeeded(scontrol.env("ANTHILL_TOKEN", &stranger).output().unwrap());
    assert!(shown.contains("JobName=private") && !shown.contains("secret-"), "{shown}");

    // A page offers each user only the actions that they may take.
    let actions = |token: &str, path: &str| -> Vec<String> {
        let (_, page) = c1.http(&format!("GET {path}"), &format!("Authorization: Bearer {token}"));
        let routes = page.split("data-action=\"").skip(1).filter_map(|rest| rest.split('"').next());
        routes.filter_map(|route| route.rsplit('/').next()).map(Into::into).collect()
    };
    let admin = c1.run("token");
    let task = format!("/jobs/{array}_2");
    assert_eq!(actions(&admin, &task), ["update", "release", "cancel"]);
    assert_eq!(actions(&boss, &task), ["cancel"]);
    assert_eq!(actions(&admin, "/nodes/n1"), ["drain"]);
    assert!(actions(&boss, "/nodes/n1").is_empty());
    assert!(actions(&admin, &format!("/jobs/{done}")).is_empty());

    let as_boss = |command: String| with_token(&n1, &boss, &command);
    let bearer = format!("Authorization: Bearer {boss}");
    let seen = [
        seen_by(&boss),
        succeeded(as_boss(format!("job {done} --json"))),
        succeeded(as_boss(format!("report {done} -o -"))),
        c1.http(&format!("GET /jobs/{done}"), &bearer).1,
        c1.http(&format!("POST /api/v1/jobs/{array}_1/cancel"), &bearer).1,
    ];
    for text in &seen {
        assert!(!text.contains("secret-"), "{text}");
    }
    let mut sacct = n1.slurm_shell(&format!("sacct -nP -j {done}.0 -o jobid,jobname"));
    let rows = succeeded(sacct.env("ANTHILL_TOKEN", &boss).output().unwrap());
    assert_eq!(rows, format!("{done}.0|\n"));
    assert!(seen[..4].iter().all(|text| text.contains("lab-name")));
    assert_eq!(n1.finished(&format!("{array}_1"))["reason"], "cancelled by lab-boss");
    assert!(succeeded(as_boss("usage --by account".into())).contains("lab"));
    for command in ["profile", "stacks", "hold", "release", "requeue"] {
        assert_refused(as_boss(format!("{command} {array}_2")), "belongs to another user");
    }
    for part in ["script", "output"] {
        assert_eq!(c1.http(&format!("GET /api/v1/jobs/{done}/{part}"), &bearer).0, 403);
    }
    assert_refused(as_boss(format!("cancel {outside}")), "there is no job");

    succeeded(as_boss(format!("account set lab --users {owner},stranger")));
    assert!(named(&c1.json(&["account"]), "lab")["users"].to_string().contains("stranger"));
    assert!(c1.run("admin log").contains("set the members of the account lab"));
    assert_refused(as_boss("account set lab --users none".into()), "only an admin");
    for other in ["lab --users stranger --budget 9", "lab --managers stranger", "default --users x"]
    {
        assert_refused(as_boss(format!("account set {other}")), "is not an admin");
    }

    // The tasks of one array may be in different accounts.
    let [split, joined] = ["lab", "default"]
        .map(|account| n1.submit(&["--hold", "--array", "1-2", "--account", account], "true"));
    n1.run(&format!("update {split}_1 --account default"));
    n1.run(&format!("update {joined}_2 --account lab"));
    succeeded(as_boss("jobs".into()));
    assert_refused(as_boss(format!("cancel {split}")), "in another account");
    let mut scancel = n1.slurm_shell("scancel -A lab");
    succeeded(scancel.env("ANTHILL_TOKEN", &boss).output().unwrap());
    for task in [&array, &split, &joined].map(|id| format!("{id}_2")) {
        assert_eq!(n1.finished(&task)["reason"], "cancelled by lab-boss");
    }
    assert_eq!(n1.job(&format!("{split}_1"))["state"], "pending");

    c1.run("policy --public-queue off");
    eventually("the queue is hidden", || listed(&stranger, "").is_empty());
}
