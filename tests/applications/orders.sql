-- Loads, indexes and queries the `wanted` number of orders, in one transaction and with a cache that holds them.
PRAGMA cache_size = -500000;
BEGIN;
CREATE TABLE orders AS
    WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < (SELECT * FROM wanted))
    SELECT id, abs(random()) % 50000 AS customer, abs(random()) % 10000 AS price FROM ids;
CREATE INDEX by_customer ON orders(customer, price);
SELECT count(*), max(total) FROM (SELECT sum(price) AS total FROM orders GROUP BY customer);
SELECT sum(place) FROM (SELECT rank() OVER (PARTITION BY customer ORDER BY price) AS place FROM orders);
COMMIT;
