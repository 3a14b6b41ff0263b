// Places orders with JDBC under HikariCP, and prints the lines that scripts/stacks/programs.py
// describes.

import com.zaxxer.hikari.HikariDataSource;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.locks.LockSupport;

final class Orders {
  static final int PRODUCTS = 8;
  static final HikariDataSource POOL = new HikariDataSource();
  static volatile boolean done;

  interface Write {
    String run(Connection db, String key) throws SQLException;
  }

  record Row(long createdAt, long id) {
    @Override
    public String toString() {
      return createdAt + " " + id;
    }
  }

  public static void main(String[] arguments) throws Exception {
    var env = System.getenv();
    POOL.setJdbcUrl(
        "jdbc:postgresql://%s:%s/%s"
            .formatted(env.get("PGHOST"), env.get("PGPORT"), env.get("PGDATABASE")));
    POOL.setUsername(env.get("PGUSER"));
    POOL.setPassword(env.get("PGPASSWORD"));
    try (var db = POOL.getConnection();
        var statement = db.createStatement()) {
      statement.execute(Files.readString(Path.of("tests/drivers/orders.sql")));
    }

    var writers = new ArrayList<Thread>();
    for (int n = 0; n < Integer.parseInt(arguments[0]); n++) {
      int writer = n;
      writers.add(new Thread(() -> write(writer)));
    }
    writers.forEach(Thread::start);
    System.in.readAllBytes();
    done = true;
    for (var writer : writers) writer.join();
    POOL.close();
  }

  static void write(int writer) {
    for (int n = 0; !done; n++) {
      attempt(Orders::placeOrder, "order-%d-%d".formatted(writer, n));
      attempt(
          (db, key) -> insert(db, "receipts", key).toString(),
          "receipt-%d-%d".formatted(writer, n));
    }
  }

  static void attempt(Write write, String key) {
    String line;
    // Closing the connection rolls back whatever was not committed.
    try (var db = POOL.getConnection()) {
      line = "ok %s %s".formatted(key, write.run(db, key));
    } catch (SQLException error) {
      var cause = error.getNextException() == null ? error : error.getNextException();
      var message = cause.toString().replaceAll("\\s+", " ");
      line = "error %s %s %s".formatted(key, cause.getSQLState(), message);
      LockSupport.parkNanos(100_000_000);
    }
    System.out.println(line);
  }

  static String placeOrder(Connection db, String key) throws SQLException {
    int product = 1 + ThreadLocalRandom.current().nextInt(PRODUCTS);
    db.setAutoCommit(false);
    var order = insert(db, "orders", key);
    var values = new StringBuilder(order.toString());
    var addItem = "INSERT INTO items (order_id, product) VALUES (?, ?)";
    try (var items = db.prepareStatement(addItem, new String[] {"id"});
        var stock = db.prepareStatement("UPDATE stock SET quantity = quantity - 1 WHERE id = ?")) {
      for (int n = 0; n < 2; n++) {
        items.setLong(1, order.id());
        items.setInt(2, product);
        items.addBatch();
      }
      items.executeBatch();
      for (var ids = items.getGeneratedKeys(); ids.next(); ) values.append(" " + ids.getLong(1));
      stock.setInt(1, product);
      stock.executeUpdate();
    }
    db.commit();
    return values.toString();
  }

  static Row insert(Connection db, String table, String key) throws SQLException {
    var sql = "INSERT INTO " + table + " (key) VALUES (?)";
    try (var insert = db.prepareStatement(sql, Statement.RETURN_GENERATED_KEYS)) {
      insert.setString(1, key);
      insert.executeUpdate();
      var row = insert.getGeneratedKeys();
      row.next();
      return new Row(row.getTimestamp("created_at").getTime(), row.getLong("id"));
    }
  }
}
