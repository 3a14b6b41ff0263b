// The retry loop for JDBC, as docs/drivers.md gives it.

import java.sql.Connection;
import java.sql.SQLException;
import javax.sql.DataSource;

final class Retry {
  static final String TRANSIENT = "(08|40001|40P01|53|55P03|57P).*";
  static final String CLAIM = "INSERT INTO done (key) VALUES (?) ON CONFLICT DO NOTHING";

  interface Work {
    void run(Connection db) throws SQLException;
  }

  static void once(DataSource pool, String key, Work work)
      throws SQLException, InterruptedException {
    for (int attempt = 0; ; attempt++) {
      // Closing the connection rolls back whatever was not committed.
      try (var db = pool.getConnection();
          var claim = db.prepareStatement(CLAIM)) {
        db.setAutoCommit(false);
        claim.setString(1, key);
        if (claim.executeUpdate() == 1) work.run(db);
        db.commit();
        return;
      } catch (SQLException error) {
        if (attempt == 9 || !String.valueOf(error.getSQLState()).matches(TRANSIENT)) throw error;
      }
      Thread.sleep((long) (50 * (1 + Math.random())) << attempt);
    }
  }
}
