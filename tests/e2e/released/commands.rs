//! Each command and flag of the release.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::deployment::Deployment;
use super::{assert_has_fields, output_of};
use crate::cli::{finish, riprap};
use crate::harness::amqp::{Broker, Kind};
use crate::harness::{Folder, Port, Process, eventually, wait_until};

#[tokio::test]
async fn the_commands_for_a_running_riprap_work() {
    let deployment = Deployment::new().await;
    let run = async |line| output_of(deployment.command(line)).await;
    let state = async || deployment.riprap.status().await["state"].clone();
    deployment.folder.write("token", "unused\n");

    assert!(run("status --admin ADMIN --token-file token").await.contains(&deployment.riprap.admin.to_string()));
    assert_has_fields("status-command.json", &run("status --json --config CONFIG").await.parse().unwrap());
    for pause in ["pause --admin ADMIN", "pause --for 2m --config CONFIG"] {
        assert_eq!(run(pause).await.matches(": paused until ").count(), 2);
        assert_eq!(state().await, "paused");
        let mut resume = deployment.command("resume");
        resume.env("RIPRAP_ADMIN__LISTEN", deployment.riprap.admin.to_string());
        output_of(resume).await;
        assert_eq!(state().await, "serving");
    }
    run("reload --admin ADMIN").await;
    deployment.riprap.wait_for_metric("riprap_reloads_total", &[("result", "ok")], 1.0).await;

    let log = deployment.folder.write("events", "");
    let _events =
        Process::spawn(&mut deployment.command("events --history --json --admin ADMIN"), &log, Signal::SIGKILL);
    let recovery = eventually("the remembered event", async || {
        let output = fs::read_to_string(&log).unwrap();
        output.lines().filter_map(|line| line.parse::<Value>().ok()).find(|event| event["event"] == "job_recovered")
    });
    assert_has_fields("events-command.json", &recovery.await);
}

#[tokio::test]
async fn check_and_recover_work() {
    let deployment = Deployment::new().await;
    let run = async |line| output_of(deployment.command(line)).await;
    let checked =
        run("check --postgres 127.0.0.1:1 --amqp 127.0.0.1:2 --client-timeout 1s --replicas 99 --url DATABASE").await;
    assert!(checked.contains("[\"127.0.0.1:1\"]") && checked.contains("[\"127.0.0.1:2\"]"), "{checked}");
    assert_eq!(checked.matches("advice: ").count(), 2, "{checked}");

    deployment.db.run("UPDATE jobs SET stuck = true").await;
    let dry_run = run("recover jobs --config CONFIG --dry-run").await;
    assert_eq!(dry_run, "would recover job 17\njobs: found 1, would recover 1, skipped 0, failed 0\n");
    run("recover jobs --config CONFIG").await;
    assert_eq!(deployment.db.value("SELECT stuck FROM jobs").await, "f");

    for (line, code) in [("recover absent --config CONFIG", 2), ("check", 2), ("dlq count", 2)] {
        assert_eq!(finish(&mut deployment.command(line)).await.0, code, "{line}");
    }
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(output_of(riprap(&["completions", shell])).await.contains("dlq"), "{shell}");
    }
}

#[tokio::test]
async fn the_dlq_commands_work() {
    let deployment = Deployment::new().await;
    let json = async |line| output_of(deployment.command(line)).await.parse::<Value>().unwrap();
    let parked = deployment.queue.parked().create(Kind::Classic, []).await;
    parked.put(["a", "b", "c"]).await;

    let broker = Broker::shared().await;
    deployment.folder.write("root.crt", &broker.certificate.ca_pem);
    let mut count = deployment.command("dlq count QUEUE --ca root.crt");
    count.env("RIPRAP_DLQ_URL", broker.login().at(broker.tls_address()).url().replace("amqp:", "amqps:"));
    assert_eq!(output_of(count).await, "3\n");
    assert_eq!(json("dlq count other --from DLQ --url BROKER --json").await, json!({"count": 3}));
    let shown = json("dlq peek QUEUE --limit 2 --url BROKER --json").await;
    assert_eq!(Vec::from_iter(shown.as_array().unwrap().iter().map(|message| &message["body"])), ["a", "b"]);
    assert_eq!(json("dlq replay QUEUE --limit 1 --keep --url BROKER --json").await, json!({"replayed": 1}));
    parked.wait_for(3).await;
    assert_eq!(json("dlq replay QUEUE --limit 2 --url BROKER --json").await, json!({"replayed": 2}));
    assert_eq!(json("dlq purge QUEUE --yes --url BROKER --json").await, json!({"purged": 1}));
    deployment.queue.assert_holds(["a", "a", "b"]).await;
}

#[tokio::test]
async fn run_takes_its_servers_from_flags_and_obeys_its_signals() {
    let (folder, down) = (Folder::new(), Port::reserve());
    let (log, server) = (folder.write("log", ""), down.address().to_string());
    let mut command = riprap(&["run", "--postgres", &server, "--amqp", &server]);
    command.envs(["POSTGRES", "AMQP"].map(|section| (format!("RIPRAP_{section}__LISTEN"), "127.0.0.1:0")));
    let mut process = Process::spawn(&mut command, &log, Signal::SIGKILL);
    let logged = async |text| wait_until(text, async || fs::read_to_string(&log).unwrap().contains(text)).await;
    logged("listening service=postgres address=127.0.0.1:").await;
    logged("listening service=amqp address=127.0.0.1:").await;
    process.signal(Signal::SIGHUP);
    logged("reloaded changed=").await;
    process.signal(Signal::SIGTERM);
    assert_eq!(process.exit().await.code(), Some(0));
}
