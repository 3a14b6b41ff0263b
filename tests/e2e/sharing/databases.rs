//! Idle server connections do not stand in the way of a test runner's databases.

use super::stage::Stage;

#[tokio::test]
async fn a_database_that_was_just_used_can_be_copied_renamed_and_dropped() {
    let stage = Stage::pool_of(2).await;
    stage.db.alter_role("CREATEDB").await;
    let mut runner = stage.client().await;
    let name = |part| format!("{}_{part}", stage.db.name);
    let (template, copy, renamed) = (name("template"), name("Copy"), name("renamed"));
    let visit = async |database: &str, sql: &str| {
        stage.login().database(database).wire().await.run(sql).await;
    };
    runner.run(format!("CREATE DATABASE {template} TEMPLATE template0")).await;
    visit(&template, "CREATE TABLE t ()").await;
    runner.run(format!("CREATE DATABASE \"{copy}\" TEMPLATE {template}")).await;
    visit(&copy, "TABLE t").await;
    runner.extended(format!("DROP DATABASE IF EXISTS \"{copy}\"")).await.ok();
    stage.login().database(&copy).refusal().await.assert_fatal("3D000");

    visit(&template, "TABLE t").await;
    runner.run(format!("ALTER DATABASE {template} RENAME TO {renamed}")).await;
    visit(&renamed, "TABLE t").await;
    runner.run(format!("DROP DATABASE {renamed}")).await;
}

#[tokio::test]
async fn a_connection_that_is_in_use_is_not_closed_for_a_drop() {
    let stage = Stage::pool_of(2).await;
    let mut busy = stage.client().await;
    busy.run("CREATE TEMP TABLE t AS SELECT 1").await;
    let mut runner = stage.login().database("postgres").wire().await;
    runner.run("SET statement_timeout = '200ms'").await;
    let reply = runner.query(format!("DROP DATABASE {}", stage.db.name)).await;
    reply.assert_error("57014");
    assert_eq!(busy.value("TABLE t").await, "1");
}
