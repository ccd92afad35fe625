"""A small shop: 100 customers, 30 products and the 600 orders of 2024.

The rows are uneven on purpose, so that a nearly right query gives another result: some customers
never order, share a name or left no email, some products never sell, and some orders are
discounted.
"""

from calendar import monthrange
from collections.abc import Iterator
from datetime import date

from sqlalchemy import Connection

from sql_env.data.dice import FIRST_NAMES, LAST_NAMES, Dice, email_address

SEED = 2024
CUSTOMER_COUNT = 100
ORDER_COUNT = 600

SCHEMA = """
CREATE TABLE customers (
    customer_id INTEGER PRIMARY KEY,
    first_name TEXT NOT NULL,
    last_name TEXT NOT NULL,
    email TEXT UNIQUE,
    city TEXT NOT NULL,
    signup_date DATE NOT NULL
);
CREATE TABLE products (
    product_id INTEGER PRIMARY KEY,
    product_name TEXT NOT NULL UNIQUE,
    category TEXT NOT NULL,
    price REAL NOT NULL,
    stock INTEGER NOT NULL
);
CREATE TABLE orders (
    order_id INTEGER PRIMARY KEY,
    customer_id INTEGER NOT NULL REFERENCES customers (customer_id),
    product_id INTEGER NOT NULL REFERENCES products (product_id),
    quantity INTEGER NOT NULL,
    total_amount REAL NOT NULL,
    order_date DATE NOT NULL CHECK (order_date BETWEEN '2024-01-01' AND '2024-12-31'),
    status TEXT NOT NULL
);
"""

# Name, category, price in cents, and how often it is ordered.
PRODUCTS = (
    ("Laptop", "Electronics", 89_999, 2),
    ("Smartphone", "Electronics", 64_900, 3),
    ("Wireless Headphones", "Electronics", 12_950, 6),
    ("Monitor", "Electronics", 22_999, 3),
    ("USB-C Charger", "Electronics", 2_499, 7),
    ("Denim Jacket", "Clothing", 7_950, 4),
    ("Cotton T-Shirt", "Clothing", 1_499, 8),
    ("Wool Sweater", "Clothing", 5_999, 4),
    ("Rain Coat", "Clothing", 10_000, 3),
    ("Coffee Maker", "Home", 8_499, 5),
    ("Desk Lamp", "Home", 3_425, 4),
    ("Chef's Knife", "Home", 5_000, 3),
    ("Air Purifier", "Home", 17_900, 0),
    ("Mystery Novel", "Books", 1_299, 7),
    ("Cookbook", "Books", 2_750, 4),
    ("World Atlas", "Books", 4_200, 1),
    ("Yoga Mat", "Sports", 2_499, 6),
    ("Tennis Racket", "Sports", 11_900, 3),
    ("Bike Helmet", "Sports", 5_475, 3),
    ("Building Blocks", "Toys", 4_999, 5),
    ("Jigsaw Puzzle", "Toys", 1_850, 4),
    ("Model Train", "Toys", 13_500, 0),
    ("Face Cream", "Beauty", 2_225, 5),
    ("Hair Dryer", "Beauty", 4_599, 3),
    ("Olive Oil", "Grocery", 1_175, 6),
    ("Green Tea", "Grocery", 649, 6),
    ("Garden Hose", "Garden", 3_199, 3),
    ("Lawn Mower", "Garden", 31_900, 1),
    ("Office Chair", "Office", 18_999, 3),
    ("Notebook Set", "Office", 999, 5),
)
CITIES = {
    "New York": 6, "Los Angeles": 5, "Chicago": 4, "Houston": 3,
    "Seattle": 3, "Boston": 2, "Denver": 2, "Miami": 2,
}  # fmt: skip
MONTHS = {1: 6, 2: 5, 3: 7, 4: 7, 5: 8, 6: 7, 7: 8, 8: 7, 9: 8, 10: 9, 11: 12, 12: 13}
QUANTITIES = {1: 9, 2: 5, 3: 3, 4: 2, 5: 1}
PERCENT_PAID = {100: 16, 90: 3, 75: 1}
STATUSES = {"completed": 14, "pending": 3, "cancelled": 3}


def fill(db: Connection) -> None:
    """Create the tables, and insert the same rows every time."""
    dice = Dice(SEED)
    signups = sorted(dice.day(date(2022, 1, 1), date(2024, 6, 30)) for _ in range(CUSTOMER_COUNT))
    db.exec_driver_sql(SCHEMA)
    db.exec_driver_sql("INSERT INTO customers VALUES (?,?,?,?,?,?)", [*_customers(dice, signups)])
    db.exec_driver_sql("INSERT INTO products VALUES (?,?,?,?,?)", [*_products(dice)])
    db.exec_driver_sql("INSERT INTO orders VALUES (?,?,?,?,?,?,?)", [*_orders(dice, signups)])


def _customers(dice: Dice, signups: list[date]) -> Iterator[tuple[object, ...]]:
    for customer_id, signup in enumerate(signups, start=1):
        first, last = dice.pick(FIRST_NAMES), dice.pick(LAST_NAMES)
        email = None if dice.chance(0.07) else email_address(first, last, customer_id)
        yield customer_id, first, last, email, dice.weighted(CITIES), signup.isoformat()


def _products(dice: Dice) -> Iterator[tuple[object, ...]]:
    for product_id, (name, category, cents, _) in enumerate(PRODUCTS, start=1):
        stock = 0 if dice.chance(0.12) else dice.between(3, 150)
        yield product_id, name, category, cents / 100, stock


def _orders(dice: Dice, signups: list[date]) -> Iterator[tuple[object, ...]]:
    appetite = [dice.weighted({0: 2, 1: 6, 2: 7, 4: 4, 7: 1}) for _ in signups]
    demand = {product_id: weight for product_id, (*_, weight) in enumerate(PRODUCTS, start=1)}
    days = sorted(_order_day(dice) for _ in range(ORDER_COUNT))
    for order_id, day in enumerate(days, start=1):
        customer_id = dice.weighted(
            {index + 1: appetite[index] for index, signup in enumerate(signups) if signup <= day}
        )
        product_id, quantity = dice.weighted(demand), dice.weighted(QUANTITIES)
        _, _, price, _ = PRODUCTS[product_id - 1]
        cents = price * quantity * dice.weighted(PERCENT_PAID) // 100
        status = dice.weighted(STATUSES)
        yield order_id, customer_id, product_id, quantity, cents / 100, day.isoformat(), status


def _order_day(dice: Dice) -> date:
    month = dice.weighted(MONTHS)
    return date(2024, month, dice.between(1, monthrange(2024, month)[1]))
