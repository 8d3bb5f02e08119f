//! What a reader comes to the report to find out.

use jiff::SignedDuration;
use keelwatch_results::text::time_to_the_second;
use keelwatch_testkit::process::wait_for;
use serde_json::json;

use super::{reader::Reader, scenes};
use crate::support::User;

fn reader_of(scene: impl FnOnce(&User)) -> Reader {
    let user = User::new();
    scene(&user);
    Reader::of(user)
}

#[test]
#[ignore = "needs Chromium"]
fn which_of_twelve_clusters_needs_me_first() {
    let reader = reader_of(scenes::twelve_clusters);
    let order = || {
        Vec::from_iter(
            reader.shown(".fleet td:first-child").iter().map(|it| it.rsplit('-').next().unwrap().to_owned()),
        )
    };
    assert_eq!(
        reader.shown(".headline"),
        [
            "5 of 12 clusters need attention: 3 failing, 2 with warnings. 1 has gone silent: gke-production-europe-west-5."
        ]
    );
    assert_eq!(order()[..5], ["9", "2", "1", "5", "3"]);
    let days = |cluster: u8| {
        let row = format!(
            "document.querySelector('a[href$=\"west-{cluster}/index.html\"]:not(.headline a)').closest('tr')"
        );
        let marks = reader
            .browser
            .evaluate(&format!("[...{row}.querySelectorAll('.marks i')].map(it => it.className)"));
        serde_json::from_value::<Vec<String>>(marks).unwrap()
    };
    assert_eq!((days(7).len(), &days(7)[27..]), (30, &["fail", "pass", "pass"].map(String::from)[..]));
    assert_eq!(days(5)[28..], ["blank", "warn"]);
    reader.assert_page_is_whole("fleet");

    reader.browser.click(".fleet th:nth-child(4) button");
    assert_eq!(order()[..5], ["9", "2", "1", "5", "3"], "by the clock's status, and not by the alphabet");
    reader.browser.click(".fleet th button");
    assert_eq!(order()[..3], ["1", "2", "3"]);

    assert!(reader.shown("#problems tbody tr")[0].ends_with("west-9 Node's clock is wrong 3 nodes new"));
    reader.browser.click("#problems td:nth-child(3) a");
    assert!(reader.shown(":target h3")[0].starts_with("fail Node's clock is wrong: 3 nodes new"));
    reader.open("clusters/gke-production-europe-west-5/index.html");
    assert_eq!(reader.shown(".headline"), ["Job has stopped reporting: 4 jobs."]);
    reader.assert_page_is_whole("silent");
}

#[test]
#[ignore = "needs Chromium"]
fn when_was_the_outage_among_a_hundred_nodes_and_what_did_it_look_like() {
    let user = User::new();
    let [from, to] = scenes::past_outage(&user);
    let reader = Reader::of(user);
    let row = format!(
        "fail node/n42 Node cannot be reached {} {} 4 min 10 s",
        time_to_the_second(from),
        time_to_the_second(to)
    );
    assert_eq!(reader.shown("#incidents tbody tr")[1..], [row]);
    assert!(reader.shown("#edges tbody tr").is_empty(), "the 396 edges are folded away");
    let lanes = reader.shown(".lane:not(.axis) > span");
    assert_eq!(
        lanes,
        ["Node's clock is wrong node/w1", "Node cannot be reached node/n42", "Deploys 3f9a1c2"]
    );
    reader.browser.click("#resolved summary");
    assert!(reader.shown("#resolved tbody tr")[0].starts_with("fail Node cannot be reached node/n42"));

    reader.browser.click("#incidents a");
    assert!(reader.shown(".past-map h3")[0].starts_with("Node cannot be reached (node/n42), from"));
    // The nodes are in order of zone and name, which puts n42 at 12.
    let hover = |row: u8, column: u8| {
        let square = "document.querySelector('.past-map:target svg > rect').getBoundingClientRect()";
        let at = reader.browser.evaluate(&format!(
            "[{square}.x + {square}.width * {column}.5 / 100, {square}.y + {square}.height * {row}.5 / 100]"
        ));
        reader
            .browser
            .devtools("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": at[0], "y": at[1]}));
        reader.shown("#tip")
    };
    assert_eq!([hover(0, 12), hover(0, 1)], [["n0 → n42: failed"], ["n0 → n12: ok, about 93 µs"]]);
    reader.assert_page_is_whole("outage");

    for (time, heading) in [
        (from + SignedDuration::from_secs(60), "Node cannot"),
        (to + SignedDuration::from_secs(600), "No fault"),
    ] {
        reader.set("at", &time.strftime("%Y-%m-%dT%H:%M:%S").to_string());
        assert!(
            matches!(&reader.shown(".past-map h3")[..], [only] if only.starts_with(heading)),
            "{heading}"
        );
    }

    // A filter is exact, and survives a reload and Back.
    reader.browser.click("#edges summary");
    reader.browser.type_in("[name=src]", "n4");
    reader.browser.type_in("[name=job]", "tcp-p2p");
    let edges = || reader.shown("#edges tbody tr");
    assert!(matches!(&edges()[..], [only] if only.starts_with("tcp-p2p n4 n42")));
    reader.browser.open(reader.browser.evaluate("location.href").as_str().unwrap());
    assert_eq!(edges().len(), 1);
    reader.browser.type_in("[name=dest]", "n5");
    assert_eq!(reader.shown("#edges output"), ["None of the 396 rows matches"]);
    reader.browser.evaluate("history.back()");
    wait_for("the earlier filter", 10, || (edges().len() == 1).then_some(()));
    assert!(
        reader.browser.evaluate("document.querySelector('nav').getBoundingClientRect().top") == 0,
        "the navigation is in view"
    );

    reader.resize(390);
    let fault = "[...document.querySelectorAll('.phone text')].find(it => it.textContent.includes('+45 s'))";
    assert_eq!(
        reader
            .browser
            .evaluate(&format!("{fault}.checkVisibility() && {fault}.getBoundingClientRect().right < 390")),
        true
    );

    reader.turn_scripts_off();
    reader.open("index.html");
    reader.browser.click("nav [href='#timeline']");
    reader.browser.click("[for=range-1]");
    reader.browser.click("#incidents a");
    assert_eq!((reader.shown(".past-map").len(), reader.shown(".lane:not(.axis)").len()), (1, 1));
}

#[test]
#[ignore = "needs Chromium"]
fn which_of_five_hundred_certificates_is_urgent_who_signed_it_and_where_is_it() {
    let reader = reader_of(scenes::five_hundred_certificates);
    assert_eq!(
        reader.shown(".headline"),
        ["Certificate has expired: secret/shop/tls-499, and 1 other problem."]
    );
    assert!(reader.shown(".findings h3")[1].contains("Certificate expires soon: 24 secrets"));
    let tree = reader.shown(".tree li");
    assert!(tree[1].starts_with("team-20-ca") && tree[2].starts_with("service-499"), "{tree:?}");
    assert!((475..500).all(|number| tree.iter().any(|row| row.starts_with(&format!("service-{number} ")))));
    reader.assert_page_is_whole("certificates");

    reader.browser.click(".findings details summary");
    assert_eq!(reader.shown(".remedy").len(), 25);
    assert_eq!(reader.shown(".remedy")[24], "Remedy: Run cmctl renew tls-498.");
    assert_eq!(reader.shown(".explanation").len(), 2);
    for (words, count, expected) in [
        ("tls-123-copy3", 1, "secret/team-4/tls-123-copy3"),
        ("alias-77.example.com", 1, "CN=service-77"),
        ("CN=team-4-ca", 17, "CN=team-4-ca"),
    ] {
        reader.set("job-certs-main1-search", words);
        let rows = reader.shown("#job-certs-main1 tbody tr");
        assert!(rows.len() == count && rows[0].contains(expected), "{words}: {rows:?}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn what_is_left_of_a_rotation_of_thirty_hosts_and_how_did_each_plan_end() {
    let runs = [
        scenes::paused_rotation(),
        scenes::plan("upgrade", "failed", 30),
        scenes::plan("backup", "succeeded", 5),
    ];
    let reader = reader_of(|user| user.store(&runs));
    assert_eq!(
        reader.shown(".tile > :first-child"),
        ["Rotation paused", "Plan backup pass", "Plan upgrade fail"]
    );
    assert_eq!(reader.shown("h1"), ["prod fail"]);
    assert_eq!(reader.shown("p.left"), ["Left: host-update-certs on 12 of 30 hosts, then 3 more stages."]);
    assert_eq!(reader.shown(".command"), ["keelwatch rotate run --id ca-2027 --until host-update-certs"]);
    let hosts = reader.shown(".hosts tbody tr");
    assert_eq!(
        [17, 18, 29].map(|at| &hosts[at]),
        ["host-17 done done left", "host-18 done failed left", "host-29 done left left"]
    );
    assert_eq!(reader.shown(".lane:not(.axis) > span"), ["Rotations ca-2027"]);
    reader.assert_page_is_whole("procedures");
    assert!(reader.user.run("report --fail-on fail").exits(1).stdout.contains("stage/upgrade/apply"));
    for (format, failure) in [
        ("junit", "<failure"),
        ("json", "stages.failed"),
        ("prometheus", "audit=\"stages\",status=\"fail\"} 1"),
    ] {
        assert!(reader.user.run(&format!("report -o {format}")).stdout.contains(failure), "{format}");
    }
}
