//! The scheduler in a simulated world, where time jumps to whatever is next.

use std::num::NonZeroUsize;

use keelwatch_results::Name;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::Stage;

const START: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Debug, Clone, Copy)]
enum Behaviour {
    /// Takes this many seconds, and fails this many times first.
    Works(u64, u32),
    /// Fails until this stage has succeeded.
    Needs(usize),
    Hangs,
}

struct Simulated<'p> {
    scheduler: Scheduler<'p, Behaviour>,
    started: Vec<StepId>,
    seconds: i64,
}

fn stage(name: &str, action: Action<Behaviour>, items: usize, depends: &[&str]) -> Stage<Behaviour> {
    let items = Items::List((0..items).map(Value::from).collect());
    let depends = depends.iter().map(|name| name.to_string()).collect();
    Stage { items, depends, ..Stage::new(Name::resembling(name), action) }
}

fn plan(parallelism: usize, stages: Vec<Stage<Behaviour>>) -> Plan<Behaviour> {
    Plan::new(Name::resembling("plan"), NonZeroUsize::new(parallelism).unwrap(), stages).unwrap()
}

fn quick() -> Action<Behaviour> {
    Action::Run(Behaviour::Works(1, 0))
}

/// Checks the rules at every start. The runner is killed after `cut` tries have ended.
fn simulate<'p>(
    plan: &'p Plan<Behaviour>,
    past: Option<&Simulated>,
    approved: &[&str],
    cut: usize,
) -> Simulated<'p> {
    let of = |stage: &Progress| Past {
        succeeded: stage.state == StageState::Succeeded,
        steps: stage.steps.clone(),
    };
    let past = past.map_or(vec![Past::default(); plan.stages.len()], |past| {
        past.scheduler.stages.iter().map(of).collect()
    });
    let mut scheduler = Scheduler::new(plan, past, &approved.iter().map(|name| name.to_string()).collect());
    let mut now = START;
    let mut started = Vec::new();
    let mut ends = BTreeMap::<StepId, (Timestamp, bool)>::new();
    for _ in 0..cut.min(1_000_000) {
        for order in scheduler.commands(now) {
            match order {
                SchedulerCommand::Start(id, _) => {
                    check_start(&scheduler, id);
                    let (Action::Run(behaviour) | Action::Until(behaviour, _)) = plan.stages[id.0].action
                    else {
                        panic!()
                    };
                    let (seconds, works) = match behaviour {
                        Behaviour::Works(seconds, failures) => {
                            (seconds, scheduler.step(id).tries >= failures)
                        }
                        Behaviour::Needs(other) => {
                            (1, scheduler.stages[other].state == StageState::Succeeded)
                        }
                        Behaviour::Hangs => (1 << 30, true),
                    };
                    assert!(ends.insert(id, (now + Duration::from_secs(seconds), works)).is_none());
                    assert!(ends.len() <= plan.parallelism.get());
                    started.push(id);
                }
                SchedulerCommand::Cancel(id) => *ends.get_mut(&id).unwrap() = (now, false),
                SchedulerCommand::ListNodes(..) => panic!(),
            }
        }
        let Some(wake) = scheduler.next_wake() else { break };
        let next_end =
            ends.iter().map(|(id, (end, works))| (*end, *id, *works)).min().filter(|(end, ..)| *end <= wake);
        now = next_end.map_or(wake, |(end, ..)| end);
        if let Some((_, id, works)) = next_end {
            ends.remove(&id);
            scheduler.finished(id, if works { Ok(None) } else { Err("no".to_owned()) }, now);
        }
    }
    assert!(cut != usize::MAX || scheduler.next_wake().is_none(), "it never ends");
    Simulated { scheduler, started, seconds: now.as_second() }
}

fn check_start(scheduler: &Scheduler<Behaviour>, (at, index): StepId) {
    let plan = scheduler.plan;
    let stages = &scheduler.stages;
    for before in (0..stages.len()).filter(|before| plan.downstream(*before, |_| true).contains(&at)) {
        let has_ended = [StageState::Failed, StageState::Skipped].contains(&stages[before].state);
        assert!(stages[before].state == StageState::Succeeded || has_ended && plan.stages[at].always);
    }
    let under_way =
        stages[at].steps.iter().filter(|step| [StepState::Running, StepState::Waiting].contains(&step.state));
    assert!(under_way.count() <= plan.stages[at].parallelism.map_or(usize::MAX, usize::from));
    if plan.stages[at].parallelism == NonZeroUsize::new(1) {
        assert!(stages[at].steps[..index].iter().all(|step| step.state == StepState::Succeeded));
    }
}

fn states(simulated: &Simulated) -> String {
    Vec::from_iter(simulated.scheduler.stages.iter().map(|stage| stage.state.as_str())).join(" ")
}

fn any_plan() -> impl Strategy<Value = Plan<Behaviour>> {
    let behaviour = prop_oneof![8 => (0..20u64, 0..3u32).prop_map(|(s, f)| Behaviour::Works(s, f)), 1 => Just(Behaviour::Hangs)];
    let one = (0..6u8, behaviour, 0..5usize, any::<u8>(), 0..3usize, 0..4u32, 1..400u64, 0..8u8);
    (1..12usize, prop::collection::vec(one, 1..8)).prop_map(|(parallelism, stages)| {
        let last = stages.len() - 1;
        let stages = stages.into_iter().enumerate().map(
            |(at, (kind, behaviour, items, edges, room, retries, timeout, flag))| {
                let action = match kind {
                    0 => Action::Barrier,
                    1 => Action::Until(behaviour, Duration::from_secs(2)),
                    _ => Action::Run(behaviour),
                };
                // Stages depend on later ones, so that the order of the file is no help.
                let depends = (at + 1..=last)
                    .filter(|other| edges >> other & 1 == 1)
                    .map(|other| format!("s{other}"))
                    .collect();
                let parallelism = NonZeroUsize::new(room);
                let timeout = Duration::from_secs(timeout);
                Stage {
                    depends,
                    parallelism,
                    retries,
                    timeout,
                    always: flag == 0,
                    approval: flag == 1,
                    ..stage(&format!("s{at}"), action, items, &[])
                }
            },
        );
        plan(parallelism, stages.collect())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_plan_ends_in_order_within_its_limits_and_deadlines(plan in any_plan()) {
        let ran = simulate(&plan, None, &[], usize::MAX);
        prop_assert!(ran.seconds as u64 <= plan.stages.iter().map(|stage| stage.timeout.as_secs()).sum());
        let is_paused = ran.scheduler.outcome() == RunState::Waiting;
        for (stage, progress) in plan.stages.iter().zip(&ran.scheduler.stages) {
            match progress.state {
                StageState::Succeeded => prop_assert!(!stage.approval && progress.steps.iter().all(|step| step.state == StepState::Succeeded)),
                StageState::Failed => prop_assert!(progress.problem.is_some()),
                StageState::Skipped => prop_assert!(ran.scheduler.has_failed && (!stage.always || stage.approval)),
                state => prop_assert!(is_paused && state != StageState::Running),
            }
        }
    }

    #[test]
    fn after_a_kill_at_any_point_no_finished_step_is_repeated(plan in any_plan(), cut in 0..30usize) {
        let all: Vec<_> = plan.stages.iter().map(|stage| stage.name.as_str()).collect();
        let killed = simulate(&plan, None, &all, cut);
        let resumed = simulate(&plan, Some(&killed), &all, usize::MAX);
        for (at, index) in resumed.started.into_iter().filter(|(at, _)| !plan.stages[*at].always) {
            prop_assert!(killed.scheduler.stages[at].steps.get(index).is_none_or(|step| step.state != StepState::Succeeded));
        }
    }

    #[test]
    fn waiters_never_starve_a_producer(waiters in 1..40usize, parallelism in 1..12usize, is_first: bool) {
        let waiting = Action::Until(Behaviour::Needs(is_first.into()), Duration::from_millis(1));
        let mut stages = vec![stage("produce", Action::Run(Behaviour::Works(15, 0)), 3, &[]), stage("wait", waiting, waiters, &[])];
        stages.rotate_left(is_first.into());
        prop_assert_eq!(simulate(&plan(parallelism, stages), None, &[], usize::MAX).scheduler.outcome(), RunState::Succeeded);
    }
}

#[test]
fn a_deadline_says_what_waited_and_who_held_the_slots() {
    let late = Stage { timeout: Duration::from_secs(60), ..stage("boot", quick(), 2, &[]) };
    let plan = plan(2, vec![stage("hog", Action::Run(Behaviour::Hangs), 2, &[]), late]);
    let ran = simulate(&plan, None, &[], usize::MAX);
    assert_eq!(
        ran.scheduler.stages[1].problem.as_ref().unwrap().message,
        "boot passed its deadline of 60 s: boot/0, boot/1 waited for a slot. Slots held: 2 of 2, by hog/0, hog/1"
    );
}

#[test]
fn retries_back_off_without_a_slot_and_a_failure_stops_only_what_depends_on_it() {
    let flaky = Stage {
        retries: 2,
        backoff: Duration::from_secs(10),
        ..stage("flaky", Action::Run(Behaviour::Works(0, 3)), 1, &[])
    };
    let report = Stage { always: true, ..stage("report", quick(), 3, &[]) };
    let gate = Stage { approval: true, ..stage("gate", Action::Barrier, 0, &[]) };
    let plan = plan(
        1,
        vec![
            flaky,
            stage("after", quick(), 1, &["flaky"]),
            stage("apart", quick(), 9, &[]),
            gate,
            report,
            stage("mail", quick(), 1, &["report"]),
        ],
    );
    let first = simulate(&plan, None, &[], usize::MAX);
    assert_eq!(
        (states(&first).as_str(), first.seconds),
        ("failed skipped succeeded skipped succeeded skipped", 10 + 20 + 3)
    );

    let second = simulate(&plan, Some(&first), &["gate"], usize::MAX);
    assert_eq!(second.started, [(0, 0), (1, 0), (4, 0), (4, 1), (4, 2), (5, 0)]);
    assert_eq!(simulate(&plan, Some(&second), &[], usize::MAX).started, []);
}

#[test]
fn an_approval_is_needed_again_for_as_long_as_it_guards_unfinished_work() {
    let gate = |name, depends: &[&str]| Stage { approval: true, ..stage(name, Action::Barrier, 0, depends) };
    let fails_once = Action::Run(Behaviour::Works(1, 1));
    let plan = plan(
        1,
        vec![
            gate("one", &[]),
            stage("a", fails_once, 1, &["one"]),
            gate("two", &["a"]),
            stage("b", quick(), 1, &["two"]),
        ],
    );
    let mut past = None;
    for (approved, expected) in [
        (&["two"][..], "waiting pending pending pending"),
        (&["one"], "succeeded failed skipped skipped"),
        (&[], "waiting pending pending pending"),
        (&["one"], "succeeded succeeded waiting pending"),
        (&["two"], "succeeded succeeded succeeded succeeded"),
        (&[], "succeeded succeeded succeeded succeeded"),
    ] {
        let ran = simulate(&plan, past.as_ref(), approved, usize::MAX);
        assert_eq!(states(&ran), expected);
        past = Some(ran);
    }
}
