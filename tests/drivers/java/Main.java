// JDBC under HikariCP, obeying the commands that tests/e2e/drivers/driver.rs describes.

import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.Objects;
import java.util.Scanner;
import java.util.concurrent.FutureTask;
import org.postgresql.PGConnection;
import org.postgresql.ds.PGSimpleDataSource;

final class Main {
  static final PGSimpleDataSource SERVER = source(System.getenv("PGDATABASE"));
  static final HikariDataSource POOL = new HikariDataSource();

  public static void main(String[] arguments) {
    POOL.setDataSource(SERVER);
    POOL.setMaximumPoolSize(1);

    for (var input = new Scanner(System.in); input.hasNextLine(); ) {
      try {
        obey(input.next(), input.nextLine().strip());
        System.out.println("ok");
      } catch (Exception | AssertionError error) {
        error.printStackTrace();
        var state = error instanceof SQLException sql ? sql.getSQLState() : null;
        System.out.println(Objects.requireNonNullElse(state, "error"));
      }
    }
    System.exit(0);
  }

  static PGSimpleDataSource source(String database) {
    var env = System.getenv();
    var source = new PGSimpleDataSource();
    source.setUrl("jdbc:postgresql://%s:%s/".formatted(env.get("PGHOST"), env.get("PGPORT")));
    source.setDatabaseName(database);
    source.setUser(env.get("PGUSER"));
    source.setPassword(env.get("PGPASSWORD"));
    return source;
  }

  static void obey(String command, String argument) throws Exception {
    switch (command) {
      case "share" -> Sharing.run(SERVER);
      case "signal" -> signal();
      case "connect" -> source(argument).getConnection().close();
      case "transact" -> {
        try (var db = POOL.getConnection()) {
          db.setAutoCommit(false);
          execute(db, argument);
          db.commit();
        }
      }
      case "record" ->
          Retry.once(POOL, argument, db -> execute(db, "INSERT INTO ledger VALUES (?)", argument));
      default -> throw new IllegalArgumentException(command);
    }
  }

  static void signal() throws Exception {
    try (var caller = SERVER.getConnection();
        var target = SERVER.getConnection()) {
      int pid = target.unwrap(PGConnection.class).getBackendPID();
      var sleeper = new FutureTask<>(() -> errorOf(target, "SELECT pg_sleep(600)"));
      new Thread(sleeper).start();
      // A cancel that comes before the statement does nothing.
      while (!sleeper.isDone()) execute(caller, "SELECT pg_cancel_backend(?)", pid);
      if (!sleeper.get().equals("57014")) throw new AssertionError(sleeper.get());

      if (caller.getMetaData().getDatabaseMajorVersion() >= 14) {
        execute(caller, "SELECT pg_terminate_backend(?, ?)", pid, 60_000L);
      } else {
        // Without a timeout, the function does not wait.
        execute(caller, "SELECT pg_terminate_backend(?)", pid);
        errorOf(target, "SELECT pg_sleep(600)");
      }
      if (target.isValid(0)) throw new AssertionError("not terminated");
    }
  }

  static String errorOf(Connection db, String sql) {
    try {
      return execute(db, sql);
    } catch (SQLException error) {
      return error.getSQLState();
    }
  }

  /** Gives the first column of the first row, if there are rows. */
  static String execute(Connection db, String sql, Object... values) throws SQLException {
    try (var statement = db.prepareStatement(sql)) {
      for (int i = 0; i < values.length; i++) statement.setObject(i + 1, values[i]);
      return statement.execute() && statement.getResultSet().next()
          ? statement.getResultSet().getString(1)
          : null;
    }
  }
}
