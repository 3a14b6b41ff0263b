"""SQLAlchemy over psycopg, and Alembic, under a test's command."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import NullPool, create_engine, delete, func, inspect, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from commands import obey
from sqlalchemy_retry import once

CLIENTS = 8
URL = "postgresql+psycopg://"
engine = create_engine(URL)
together = threading.Barrier(CLIENTS, timeout=20)


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    body: Mapped[str]


def tenant(n):
    with engine.connect() as db, Session(db) as session:
        session.execute(select(func.set_config("app.tenant", str(n), False)))
        session.commit()
        for turn in range(5):
            together.wait()
            session.add_all([Note(body=f"{n} a{turn}"), Note(body=f"{n} b{turn}")])
            session.commit()
        with session.begin_nested() as savepoint:
            session.execute(delete(Note))
            savepoint.rollback()
        notes = session.scalars(select(Note).execution_options(yield_per=3))
        assert [note.body.split()[0] for note in notes] == [str(n)] * 10


def migrate():
    config = Config(attributes={"engine": engine})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")))
    command.upgrade(config, "head")
    schema = inspect(engine)
    assert [column["name"] for column in schema.get_columns("orders")] == ["id", "state"]
    assert [index["name"] for index in schema.get_indexes("orders")] == ["orders_by_state"]
    with engine.connect() as db:
        assert db.scalar(text("SELECT state FROM orders")) == "sent"
    command.downgrade(config, "base")
    assert not inspect(engine).has_table("orders")


def share():
    with ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(tenant, range(1, CLIENTS + 1)))
    migrate()


def transact(sql):
    with engine.begin() as db:
        db.execute(text(sql))


def record(key):
    insert = text("INSERT INTO ledger VALUES (:key)")
    once(engine, key, lambda session: session.execute(insert, {"key": key}))


obey(
    share=share,
    connect=lambda name: create_engine(f"{URL}/{name}", poolclass=NullPool).connect().close(),
    transact=transact,
    record=record,
)
