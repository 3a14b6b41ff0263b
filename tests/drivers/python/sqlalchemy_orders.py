"""Places orders with SQLAlchemy's ORM over psycopg, for scripts/continuity."""

from datetime import datetime

from sqlalchemy import DateTime, ForeignKey, create_engine, func, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, sessionmaker

import writers

engine = create_engine("postgresql+psycopg://")
Session = sessionmaker(engine)


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Keyed:
    key: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(DateTime(timezone=True), server_default=func.now())


class Order(Keyed, Base):
    __tablename__ = "orders"
    items: Mapped[list["Item"]] = relationship()


class Item(Base):
    __tablename__ = "items"
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    product: Mapped[int]


class Stock(Base):
    __tablename__ = "stock"
    quantity: Mapped[int]


class Receipt(Keyed, Base):
    __tablename__ = "receipts"


def place_order(key, product):
    with Session.begin() as session:
        order = Order(key=key, items=[Item(product=product), Item(product=product)])
        session.add(order)
        session.execute(
            update(Stock).where(Stock.id == product).values(quantity=Stock.quantity - 1)
        )
        # After the commit, these would be read from the database again.
        return order.created_at, order.id, *(item.id for item in order.items)


def save_receipt(key):
    with Session.begin() as session:
        session.add(receipt := Receipt(key=key))
        session.flush()
        return receipt.created_at, receipt.id


Base.metadata.create_all(engine)
with Session.begin() as session:
    session.add_all(Stock(id=product, quantity=0) for product in writers.PRODUCTS)
writers.run(place_order, save_receipt)
