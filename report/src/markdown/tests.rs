use keelwatch_results::{
    History, Policy, Run, Waivers,
    testing::{finding, hour, run},
};

use super::*;

fn summary(run: Run, accepted: &[&str]) -> Summary {
    let policy = Policy { now: hour(1), waivers: Waivers(None), max_age: None, confirm_runs: 1 };
    let history = History::from_iter([run]);
    let (name, jobs) = history.clusters.first_key_value().unwrap();
    let baseline = Baseline::of(&Vec::from_iter(accepted.iter().copied().map(finding)));
    Summary::of(
        &ClusterStatus::of(name, jobs, Some(baseline), &policy),
        Some("https://reports.example/a (1)"),
    )
}

#[test]
fn the_verdict_comes_first_then_what_is_new_and_the_rest_is_folded() {
    let run = run(0, &["fail clock.step node/old", "warn clock.step node/new"]);
    let expected = "### ❌ `prod`: fail

1 failure, 1 warning · **1 new** · [Full report](https://reports.example/a%20%281%29)

| Job | Status | As of |
|---|---|---|
| clock | ❌ fail | 2026-01-01 00:00 UTC |

#### New (1)

- ⚠️ **warn** · `node/new` · `clock.step`<br>What was found<br>**Remedy:** What to do.

<details><summary>Resolved (1)</summary>

- **resolved** · `node/fixed` · `clock.step` · fail

</details>

<details><summary>Accepted (1)</summary>

- ❌ **fail** · `node/old` · `clock.step`<br>What was found

</details>
";
    assert_eq!(
        summary(run, &["fail clock.step node/old", "fail clock.step node/fixed"]).render(usize::MAX),
        expected
    );
}

#[test]
fn findings_that_are_alike_are_one_item_with_one_remedy() {
    let body = summary(run(0, &["warn clock.step node/a", "warn clock.step node/b"]), &[]).render(usize::MAX);
    let expected = "- ⚠️ **warn** · Clock jumped · 2 nodes · `clock.step`<br>**Remedy:** What to do.
  - `node/a`: What was found
  - `node/b`: What was found
";
    assert!(body.ends_with(expected), "{body}");
}

#[test]
fn over_the_limit_whole_rows_go_the_least_severe_first_and_are_counted() {
    let lines: Vec<_> =
        (0..300).map(|n| format!("{0} clock.step node/{0}{n}", ["info", "warn", "fail"][n % 3])).collect();
    let summary = summary(run(0, &Vec::from_iter(lines.iter().map(String::as_str))), &[]);
    for limit in [1_000, 3_000, 6_000, 9_000] {
        let body = summary.render(limit);
        let [fails, warns, notes] =
            ["`node/fail", "`node/warn", "`node/info"].map(|word| body.matches(word).count());
        assert!(body.len() <= limit && body.len() > limit - 200, "{}", body.len());
        assert!((warns == 0 || fails == 100) && (notes == 0 || warns == 100));
        assert!(body.contains(&format!("**{} findings left out**", 300 - fails - warns - notes)));
        assert_eq!(body.matches("<details>").count(), body.matches("</details>").count());
    }
}

#[test]
fn the_fingerprint_follows_findings_and_not_measurements() {
    let fingerprint = |at, line, message: &str| {
        let mut run = run(at, &[line]);
        run.findings[0].message = message.to_owned();
        summary(run, &[]).fingerprint()
    };
    let first = fingerprint(0, "warn clock.step node/a", "45.01 s");
    assert_eq!(first, fingerprint(1, "warn clock.step node/a", "45.02 s"));
    assert_ne!(first, fingerprint(1, "fail clock.step node/a", "45.01 s"));
    assert_ne!(first, fingerprint(1, "warn clock.step node/b", "45.01 s"));
}
