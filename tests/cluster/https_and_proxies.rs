//! The web pages as a site deploys them: over HTTPS, under a path prefix, and behind an
//! authenticating proxy.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, succeeded};
use anthill_test_support::namespaces::Network;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

const SECRET: &str = "X-Anthill-Proxy-Secret: correct horse battery";

fn new_certificate(cluster: &Cluster) -> CertificateDer<'static> {
    let made = rcgen::generate_simple_self_signed(["hpc.test".into()]).unwrap();
    cluster.write("key.pem", made.signing_key.serialize_pem());
    cluster.write("chain.pem", made.cert.pem());
    made.cert.der().clone()
}

/// Sends a request over HTTPS, trusting only the given certificate, and returns the whole response.
#[expect(deprecated, reason = "ring is what the product uses")]
pub(crate) fn https(
    address: &str,
    trusted: &CertificateDer<'static>,
    request: &str,
    header: &str,
) -> String {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.clone()).unwrap();
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
    let connection = ClientConnection::new(config.into(), "hpc.test".try_into().unwrap()).unwrap();
    let mut stream = StreamOwned::new(connection, TcpStream::connect(address).unwrap());
    write!(stream, "{request} HTTP/1.0\r\nAccept: */*\r\n{header}\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn https_beneath_a_path_with_a_proxy_that_names_the_user() {
    let mut site = EnrolledCluster::new(1, 1);
    let cluster = site.on("c1");
    let address = cluster.address();
    let mut certificate = new_certificate(&cluster);
    cluster.write("secret", "correct horse battery\n");
    fs::set_permissions(cluster.path("secret"), fs::Permissions::from_mode(0o600)).unwrap();
    let [chain, key, secret] = ["chain.pem", "key.pem", "secret"].map(|name| cluster.path(name));
    site.stop("c1");
    site.configure(
        "c1",
        &format!(
            "[collector]\nurl = \"https://hpc.test/anthill/\"\ncertificate = {chain:?}\n\
             key = {key:?}\nproxy_secret_file = {secret:?}\n"
        ),
    );
    site.start("c1");
    site.await_health();
    let job = cluster.finished(&cluster.submit(&[], "true"));
    assert_eq!(job["url"], "https://hpc.test/anthill/jobs/1");

    // A client that sends nothing must not delay the others.
    let _silent = TcpStream::connect(&address).unwrap();
    let link = cluster.ok(&["open", "1", "--print"]);
    let follow = link.trim().replace("https://hpc.test", "GET ");
    let response = https(&address, &certificate, &follow, "A: b");
    assert!(response.contains("location: /anthill/jobs/1#key="), "{response}");
    assert!(response.contains("Path=/anthill;") && response.contains("; Secure"), "{response}");

    certificate = new_certificate(&cluster);
    let ask = |request: &str, header: &str| https(&address, &certificate, request, header);
    let owner = format!("X-Remote-User: {}", job["user"].as_str().unwrap());
    let proxied = format!("{SECRET}\r\n{owner}");
    for page in ["/", "/jobs", "/jobs/1", "/queue", "/nodes/n1", "/usage"] {
        let response = ask(&format!("GET /anthill{page}"), &proxied);
        assert_eq!(&response[9..12], "200", "{response}");
        let mut links = response.split("=\"/").skip(1);
        assert!(
            links.all(|link| link.starts_with("anthill/") || link.starts_with("anthill\"")),
            "{page}: {response}"
        );
    }
    // A page says when jobs are hidden from the user, instead of just showing an empty list.
    let stranger = format!("{SECRET}\r\nX-Remote-User: other");
    for page in ["/jobs", "/usage", &format!("/users/{}", job["user"].as_str().unwrap())] {
        let response = ask(&format!("GET {page}"), &stranger);
        assert!(response.contains("are hidden from you"), "{page}: {response}");
        assert!(
            !response.contains("No jobs here") && !response.contains("card tile"),
            "{response}"
        );
    }
    let page = ask("GET /sessions", &proxied);
    let key = page.split_once(r#""anthill-key" content=""#).unwrap().1.split_once('"').unwrap().0;
    let key = format!("X-Anthill-Key: {key}");
    for (request, header, status) in [
        ("GET /jobs/1", &proxied, "200"),
        ("GET /jobs/1", &owner, "401"),
        ("GET /jobs/1", &format!("{SECRET}!\r\n{owner}"), "401"),
        ("GET /jobs/1", &format!("{proxied}\r\nX-Remote-User: other"), "401"),
        ("GET /jobs/1", &format!("{SECRET}\r\nX-Remote-User: other"), "404"),
        ("POST /api/v1/jobs/1/cancel", &proxied, "403"),
        ("POST /api/v1/jobs/9/cancel", &format!("{proxied}\r\n{key}"), "404"),
        (
            "POST /api/v1/jobs/9/cancel",
            &format!("{SECRET}\r\nX-Remote-User: other\r\n{key}"),
            "403",
        ),
        ("POST /api/v1/jobs/9/cancel", &key, "401"),
    ] {
        assert_eq!(&ask(request, header)[9..12], status, "{request} with {header}");
    }
}

#[test]
fn without_the_sites_certificate_https_has_one_from_the_clusters_authority() {
    let mut site = EnrolledCluster::empty(None);
    succeeded(site.enrolling("c1", &["init", "--name", "c1", "--url", "https://hpc.test"]));
    site.start("c1");
    site.await_health();
    let cluster = site.on("c1");
    let authority = CertificateDer::from_pem_slice(cluster.ok(&["ca"]).as_bytes()).unwrap();
    let response = https(&cluster.address(), &authority, "GET /api/v1/status", &cluster.bearer());
    assert_eq!(&response[9..12], "200", "{response}");
}

#[test]
#[ignore = "needs root and curl"]
fn plain_http_from_the_network_is_only_for_a_proxy() {
    let mut site = EnrolledCluster::empty(Some(Network::create())).with(1, 0);
    let cluster = site.on("c1");
    cluster.write("ca.pem", cluster.ok(&["ca"]));
    assert_eq!(site.status("c1")["collectors"][0]["url"], "https://10.7.0.1:7070");
    assert!(cluster.run("open --print").starts_with("https://10.7.0.1:7070/?code="));

    let bearer = cluster.bearer();
    let curl = |site: &EnrolledCluster, host: &str, header: &str, url: &str| {
        let enter = site.network.as_ref().unwrap().enter(host);
        let mut curl = cluster.in_scratch(&enter[0]);
        curl.args(&enter[1..]).args(["curl", "-sS", "--noproxy", "*", "-o", "/dev/null"]);
        curl.args(["-w", "%{http_code} %{redirect_url}", "-H", header, url]);
        succeeded(curl.arg("--cacert").arg(cluster.path("ca.pem")).output().unwrap())
    };
    for (host, header, url, answer) in [
        ("n1", &*bearer, "https://10.7.0.1:7070/api/v1/status", "200 "),
        ("n1", &bearer, "https://c1:7070/api/v1/status", "200 "),
        ("n1", &bearer, "http://10.7.0.1:7070/api/v1/status", "403 "),
        ("n1", "A: b", "http://10.7.0.1:7070/?code=1", "403 "),
        ("n1", "A: b", "http://10.7.0.1:7070/jobs", "307 https://10.7.0.1:7070/jobs"),
        ("c1", &bearer, "http://127.0.0.1:7070/api/v1/status", "200 "),
    ] {
        assert_eq!(curl(&site, host, header, url), answer, "{url} from {host}");
    }

    site.stop("c1");
    site.configure("c1", "[collector]\nproxy_addresses = [\"10.7.0.4\"]\n");
    site.start("c1");
    for (host, answer) in [("n1", "200 "), ("n2", "403 ")] {
        assert_eq!(curl(&site, host, &bearer, "http://10.7.0.1:7070/api/v1/status"), answer);
    }
}
