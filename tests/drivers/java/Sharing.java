// What JDBC applications do that poolers tend to break.

import java.io.StringReader;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import javax.sql.DataSource;
import org.postgresql.PGConnection;

final class Sharing {
  static final int CLIENTS = 8;
  static final CyclicBarrier TOGETHER = new CyclicBarrier(CLIENTS);

  static void run(DataSource server) throws Exception {
    var threads = Executors.newCachedThreadPool();
    var tenants =
        IntStream.rangeClosed(1, CLIENTS).mapToObj(n -> threads.submit(() -> tenant(server, n)));
    for (var tenant : tenants.toList()) tenant.get();
    try (var a = server.getConnection();
        var b = server.getConnection()) {
      sessions(a, b);
    }
  }

  static Void tenant(DataSource server, int n) throws Exception {
    try (var db = server.getConnection()) {
      db.setClientInfo("ApplicationName", "app" + n);
      Main.execute(db, "SET app.tenant = " + n);
      // From its fifth run a statement is named, S_1 for every client, and its results are binary.
      for (int turn = 0; turn < 8; turn++) {
        TOGETHER.await(20, TimeUnit.SECONDS);
        expect(n + turn, Main.execute(db, "SELECT " + n + " + ?", turn));
        expect("app" + n, Main.execute(db, "SHOW application_name"));
      }

      // The isolation level is a session setting, made outside any transaction.
      var serializable = n == 1;
      if (serializable) db.setTransactionIsolation(Connection.TRANSACTION_SERIALIZABLE);
      db.setAutoCommit(false);
      var insert = "INSERT INTO notes (body) VALUES (?)";
      try (var batch = db.prepareStatement(insert, Statement.RETURN_GENERATED_KEYS)) {
        for (int turn = 0; turn < 10; turn++) {
          batch.setString(1, "note " + turn);
          batch.addBatch();
        }
        expect(10, batch.executeBatch().length);
      }
      var savepoint = db.setSavepoint();
      Main.execute(db, "DELETE FROM notes");
      db.rollback(savepoint);
      db.commit();
      var level = serializable ? "serializable" : "read committed";
      expect(level, Main.execute(db, "SHOW transaction_isolation"));

      try (var pages = db.createStatement()) {
        pages.setFetchSize(3);
        int count = 0;
        for (var rows = pages.executeQuery("SELECT tenant FROM notes"); rows.next(); count++) {
          expect(n, rows.getInt(1));
        }
        expect(10, count);
      }
      db.commit();
      return null;
    }
  }

  static void sessions(Connection a, Connection b) throws Exception {
    var extras = a.unwrap(PGConnection.class);
    expect(1, extras.getCopyAPI().copyIn("COPY scratch FROM STDIN", new StringReader("1\t2\n")));
    expect(true, a.getMetaData().getColumns(null, null, "notes", "body").next());
    expect(true, a.isValid(20));

    // Large objects travel in the function-call message.
    a.setAutoCommit(false);
    var objects = extras.getLargeObjectAPI();
    try (var object = objects.open(objects.createLO())) {
      object.write(new byte[100_000]);
      expect(100_000, object.size());
    }
    a.setAutoCommit(true);

    // The named statement goes stale, and the driver prepares it again when it sees why.
    Main.execute(a, "CREATE TABLE growing AS SELECT 1 AS one");
    for (int turn = 0; turn < 6; turn++) Main.execute(a, "SELECT * FROM growing");
    Main.execute(b, "ALTER TABLE growing ADD two int");
    expect(1, Main.execute(a, "SELECT * FROM growing"));

    Main.execute(a, "LISTEN news");
    Main.execute(b, "NOTIFY news, 'hello'");
    expect("hello", extras.getNotifications(20_000)[0].getParameter());

    try (var sleeper = b.createStatement()) {
      sleeper.setQueryTimeout(1);
      sleeper.execute("SELECT pg_sleep(600)");
      throw new AssertionError("not cancelled");
    } catch (SQLException error) {
      expect("57014", error.getSQLState());
    }
    expect(1, Main.execute(b, "SELECT 1"));
  }

  static void expect(Object expected, Object actual) {
    if (!String.valueOf(expected).equals(String.valueOf(actual))) {
      throw new AssertionError("expected " + expected + ", got " + actual);
    }
  }
}
