// Uses riprap's console with JDBC, as tests/e2e/drivers/console.rs describes.

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;

final class Console {
  public static void main(String[] arguments) throws SQLException {
    var env = System.getenv();
    var url = "jdbc:postgresql://%s:%s/%s".formatted(env.get("PGHOST"), env.get("PGPORT"), env.get("PGDATABASE"));
    try (var db = DriverManager.getConnection(url, env.get("PGUSER"), env.get("PGPASSWORD"))) {
      db.setAutoCommit(false);
      try {
        show(db, "nonsense");
        throw new AssertionError("no error");
      } catch (SQLException error) {
        if (!error.getSQLState().equals("42601") || !db.isValid(30)) {
          throw error;
        }
      }
      db.getTransactionIsolation();
      var stats = show(db, "STATS");
      var holder = show(db, "CLIENTS");
      db.createStatement().execute("KILL_CLIENT " + holder.getLong("id"));
      var sent = stats.getBigDecimal("total_sent").toPlainString();
      var name = holder.getString("application_name");
      System.out.println(sent + " " + name + " " + (holder.getDouble("held_seconds") >= 0));
      db.commit();
    }
  }

  /** The first row, after enough runs that the driver names the statement and asks for binary results. */
  static ResultSet show(Connection db, String what) throws SQLException {
    var statement = db.prepareStatement("SHOW " + what);
    for (int run = 0; run < 7; run++) {
      statement.executeQuery().close();
    }
    var rows = statement.executeQuery();
    rows.next();
    return rows;
  }
}
