// Uses riprap's console as tests/e2e/drivers/console.rs describes, with the driver that the argument names.
package main

import (
	"database/sql"
	"fmt"
	"log"
	"os"

	_ "github.com/jackc/pgx/v4/stdlib"
	_ "github.com/lib/pq"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// The first row of a SHOW, by column.
func show(tx *sql.Tx, what string) map[string]any {
	rows, err := tx.Query("SHOW " + what + ";")
	check(err)
	defer rows.Close()
	columns, err := rows.Columns()
	check(err)
	values := make([]any, len(columns))
	for index := range values {
		values[index] = new(any)
	}
	rows.Next()
	check(rows.Scan(values...))
	row := map[string]any{}
	for index, column := range columns {
		row[column] = *values[index].(*any)
	}
	return row
}

func main() {
	db, err := sql.Open(os.Args[1], "sslmode=disable")
	check(err)
	check(db.Ping())
	if _, err := db.Exec("SHOW nonsense"); err == nil {
		log.Fatal("no error")
	}
	tx, err := db.Begin()
	check(err)
	stats, holder := show(tx, "STATS"), show(tx, "CLIENTS")
	check(tx.Commit())
	_, err = db.Exec(fmt.Sprint("KILL_CLIENT ", holder["id"]))
	check(err)
	fmt.Printf("%s %s %t\n", stats["total_sent"], holder["application_name"], holder["held_seconds"].(float64) >= 0)
}
