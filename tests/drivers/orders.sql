-- The tables of the order programs that have no ORM to make them.
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    reference uuid NOT NULL DEFAULT gen_random_uuid(),
    key text,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE items (id bigserial PRIMARY KEY, order_id bigint REFERENCES orders, product int);
CREATE TABLE receipts (id bigserial PRIMARY KEY, key text, created_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE stock (id int PRIMARY KEY, quantity int);
INSERT INTO stock SELECT generate_series(1, 8), 0;
