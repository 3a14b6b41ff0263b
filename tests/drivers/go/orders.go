// Places orders with pgx, and prints the lines that scripts/stacks/programs.py describes.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgconn"
	"github.com/jackc/pgx/v4"
	"github.com/jackc/pgx/v4/pgxpool"
)

const products = 8

// A write gives its row's creation time and the ids of its rows.
type write func(ctx context.Context, pool *pgxpool.Pool, key string) (string, error)

func placeOrder(ctx context.Context, pool *pgxpool.Pool, key string) (string, error) {
	var createdAt time.Time
	var order, first, second int64
	product := 1 + rand.Intn(products)
	err := pool.BeginFunc(ctx, func(tx pgx.Tx) error {
		row := tx.QueryRow(ctx, "INSERT INTO orders (key) VALUES ($1) RETURNING id, created_at", key)
		if err := row.Scan(&order, &createdAt); err != nil {
			return err
		}
		const addItem = "INSERT INTO items (order_id, product) VALUES ($1, $2) RETURNING id"
		batch := &pgx.Batch{}
		batch.Queue(addItem, order, product)
		batch.Queue(addItem, order, product)
		batch.Queue("UPDATE stock SET quantity = quantity - 1 WHERE id = $1", product)
		results := tx.SendBatch(ctx, batch)
		defer results.Close()
		for _, id := range []*int64{&first, &second} {
			if err := results.QueryRow().Scan(id); err != nil {
				return err
			}
		}
		return results.Close()
	})
	return fmt.Sprint(createdAt.UnixMilli(), order, first, second), err
}

func saveReceipt(ctx context.Context, pool *pgxpool.Pool, key string) (string, error) {
	var createdAt time.Time
	var id int64
	row := pool.QueryRow(ctx, "INSERT INTO receipts (key) VALUES ($1) RETURNING id, created_at", key)
	err := row.Scan(&id, &createdAt)
	return fmt.Sprint(createdAt.UnixMilli(), id), err
}

func attempt(pool *pgxpool.Pool, work write, key string) {
	values, err := work(context.Background(), pool, key)
	if err == nil {
		fmt.Println("ok", key, values)
		return
	}
	cause := &pgconn.PgError{Code: "none"}
	errors.As(err, &cause)
	fmt.Printf("error %s %s %q %s\n", key, cause.Code, err, cause.Detail)
	time.Sleep(100 * time.Millisecond)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	writers, err := strconv.Atoi(os.Args[1])
	check(err)
	schema, err := os.ReadFile("tests/drivers/orders.sql")
	check(err)
	running, stop := context.WithCancel(context.Background())
	pool, err := pgxpool.Connect(running, "")
	check(err)
	_, err = pool.Exec(running, string(schema))
	check(err)

	var group sync.WaitGroup
	for writer := 0; writer < writers; writer++ {
		group.Add(1)
		go func(writer int) {
			defer group.Done()
			for n := 0; running.Err() == nil; n++ {
				attempt(pool, placeOrder, fmt.Sprintf("order-%d-%d", writer, n))
				attempt(pool, saveReceipt, fmt.Sprintf("receipt-%d-%d", writer, n))
			}
		}(writer)
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	check(err)
	stop()
	group.Wait()
}
