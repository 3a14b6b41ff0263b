"""Places orders with Django, for scripts/continuity."""

import os

import django
from django.conf import settings
from django.db import close_old_connections, connection, models, transaction
from django.db.models.functions import Now

import writers

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(
    DATABASES={"default": DATABASE}, DEFAULT_AUTO_FIELD="django.db.models.BigAutoField"
)
django.setup()


def table(name):
    return type("Meta", (), {"app_label": "shop", "db_table": name})


class Order(models.Model):
    Meta = table("orders")
    key = models.TextField()
    created_at = models.DateTimeField(db_default=Now())


class Item(models.Model):
    Meta = table("items")
    order = models.ForeignKey(Order, models.CASCADE)
    product = models.IntegerField()


class Stock(models.Model):
    Meta = table("stock")
    quantity = models.IntegerField()


class Receipt(models.Model):
    Meta = table("receipts")
    key = models.TextField()
    created_at = models.DateTimeField(db_default=Now())


def place_order(key, product):
    # Django does this between requests. By default it closes the connection.
    close_old_connections()
    with transaction.atomic():
        stock = Stock.objects.only("id").get(id=product)
        order = Order.objects.create(key=key)
        items = Item.objects.bulk_create(Item(order=order, product=stock.id) for _ in range(2))
        Stock.objects.filter(id=product).update(quantity=models.F("quantity") - 1)
    return order.created_at, order.id, *(item.id for item in items)


def save_receipt(key):
    receipt = Receipt.objects.create(key=key)
    return receipt.created_at, receipt.id


with connection.schema_editor() as editor:
    for model in Order, Item, Stock, Receipt:
        editor.create_model(model)
Stock.objects.bulk_create(Stock(id=product, quantity=0) for product in writers.PRODUCTS)
writers.run(place_order, save_receipt)
