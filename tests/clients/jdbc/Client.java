import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Timestamp;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;

/** Writes and reads through the JDBC driver, and prints a line for each thing that it saw. */
public class Client {
  public static void main(String[] arguments) throws SQLException {
    String url = "jdbc:clickhouse:" + arguments[0];
    write(url, arguments[1], 1);
    write(url + "?beta.row_binary_for_simple_insert=true", arguments[1], 3);
    try (Connection connection = DriverManager.getConnection(url, "default", arguments[1]);
        Statement statement = connection.createStatement()) {
      print("schemas", connection.getMetaData().getSchemas(), "TABLE_SCHEM");
      print("tables", connection.getMetaData().getTables(null, "%", "%", null), "TABLE_NAME");
      print("columns", connection.getMetaData().getColumns(null, "default", "totals", "%"), "COLUMN_NAME");
      print("keys", connection.getMetaData().getPrimaryKeys(null, "default", "orders"), "COLUMN_NAME");
      System.out.println("types " + connection.getMetaData().getTypeInfo().next());
      print("total", statement.executeQuery("SELECT sum(total) AS total FROM totals"), "total");
      statement.setMaxRows(2);
      statement.setQueryTimeout(600);
      print("first", statement.executeQuery("SELECT id FROM orders ORDER BY id"), "id");
      for (String refused : List.of("SELECT * FROM nothing", "SELECT file('x')", "DROP TABLE orders")) {
        try {
          statement.execute(refused);
        } catch (SQLException error) {
          System.out.println("refusal " + error.getErrorCode() + " " + error.getMessage().contains("DB::Exception"));
        }
      }
    }
  }

  private static void write(String url, String password, int first) throws SQLException {
    try (Connection connection = DriverManager.getConnection(url, "default", password);
        PreparedStatement insert = connection.prepareStatement("INSERT INTO orders VALUES (?, ?, ?, ?, ?)")) {
      for (long id = first; id < first + 2; id++) {
        insert.setLong(1, id);
        insert.setTimestamp(2, Timestamp.from(Instant.parse("2026-03-01T10:00:00Z")));
        insert.setString(3, "D'E");
        insert.setBigDecimal(4, new BigDecimal("1.25"));
        insert.setObject(5, new String[] {"a"});
        insert.addBatch();
      }
      insert.executeBatch();
    }
  }

  private static void print(String label, ResultSet rows, String column) throws SQLException {
    List<String> values = new ArrayList<>();
    while (rows.next()) {
      values.add(rows.getString(column));
    }
    values.sort(null);
    System.out.println(label + " " + String.join(",", values));
  }
}
