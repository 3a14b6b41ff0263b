//! Users, roles and servers that may not do all that a look-up needs.

use super::{Fixture, OURS, with_table};
use crate::harness::Database;

async fn other_role(db: &Database) -> String {
    let role = format!("{}_role", db.user);
    db.admin().await.run(format!("CREATE ROLE {role} ROLE {}", db.user)).await;
    role
}

#[tokio::test]
async fn a_backend_is_ended_with_the_rights_of_the_login_and_not_of_its_default_role() {
    let db = with_table(Database::shared().await).await;
    db.alter_role(&format!("SET role = {}", other_role(&db).await)).await;
    let mut fixture = Fixture::new(&db, "").await;
    let written = fixture.write().await;
    fixture.relay.delay_request("COMMIT");
    fixture.client.start("COMMIT").await;
    fixture.assert_carried("replayed").await;
    assert_eq!(db.value(&format!("SELECT pg_xact_status('{}')", written.id)).await, "aborted");
}

#[tokio::test]
async fn a_revoked_function_costs_the_look_up_and_never_a_transaction() {
    for (function, is_granted_to_user) in
        [("pg_current_wal_insert_lsn", true), ("pg_xact_status", false), ("pg_control_system", false)]
    {
        let db = with_table(Database::shared().await).await;
        let (role, mut admin) = (other_role(&db).await, db.admin().await);
        admin.run(format!("REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC")).await;
        if is_granted_to_user {
            admin.run(format!("GRANT EXECUTE ON FUNCTION {function} TO {}", db.user)).await;
        }
        let mut fixture = Fixture::new(&db, "").await;
        fixture.client.run(format!("SET ROLE {role}")).await;
        fixture.write().await;
        fixture.lose_answer().await;
        fixture.assert_unknown("unsupported").await;
        assert_eq!(db.value(OURS).await, "1", "{function}");
    }
}

#[tokio::test]
async fn a_password_that_no_longer_works_leaves_the_outcome_unknown() {
    let db = with_table(Database::shared().await).await;
    let mut fixture = Fixture::new(&db, "").await;
    fixture.write().await;
    fixture.lose_answer().await;
    db.alter_role("PASSWORD 'another'").await;
    fixture.assert_unknown("login_refused").await;
}
