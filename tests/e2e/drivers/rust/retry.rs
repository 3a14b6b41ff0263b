//! The retry loop for tokio-postgres, as docs/drivers.md gives it.

use std::time::Duration;

use tokio_postgres::{Client, Error, Transaction};

const TRANSIENT: [&str; 6] = ["08", "40001", "40P01", "53", "55P03", "57P"];
const CLAIM: &str = "INSERT INTO done (key) VALUES ($1) ON CONFLICT DO NOTHING";

pub async fn once(
    client: &mut Client,
    key: &str,
    work: impl AsyncFn(&Transaction) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut attempt = 0;
    loop {
        let outcome: Result<(), Error> = async {
            let db = client.transaction().await?;
            if db.execute(CLAIM, &[&key]).await? == 1 {
                work(&db).await?;
            }
            db.commit().await
        }
        .await;
        let state = outcome.as_ref().err().and_then(Error::code);
        let transient = state.is_some_and(|s| TRANSIENT.iter().any(|t| s.code().starts_with(t)));
        if attempt == 9 || !transient {
            return outcome;
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(50..100) << attempt)).await;
        attempt += 1;
    }
}
