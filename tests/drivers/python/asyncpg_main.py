"""asyncpg and its pool, under a test's command."""

import asyncio

import asyncpg

from asyncpg_retry import once
from commands import obey

CLIENTS = 8


async def tenant(db, n):
    await db.execute("SELECT set_config('app.tenant', $1, false)", str(n))
    # Prepared with Flush and no Sync, under a name that other clients use too.
    add = await db.prepare(f"SELECT {n} + $1, current_setting('app.tenant')", name="add")
    for turn in range(8):
        assert tuple(await add.fetchrow(turn)) == (n + turn, str(n))
        await db.execute("INSERT INTO notes (body) VALUES ($1)", f"note {turn}")
    await db.executemany("INSERT INTO notes (body) VALUES ($1)", [["a"], ["b"]])

    # An unknown type makes asyncpg query the catalog between its Parse and its Bind.
    assert await db.fetchval("SELECT $1::mood[]", ["calm"]) == ["calm"]
    await db.copy_records_to_table("scratch", records=[(n, row) for row in range(500)])
    async with db.transaction(isolation="repeatable_read"):
        savepoint = db.transaction()
        await savepoint.start()
        await db.execute("DELETE FROM notes; SET app.tenant = '0'")
        await savepoint.rollback()
        rows = db.cursor("SELECT n FROM scratch WHERE tenant = $1", n)
        assert sorted([row["n"] async for row in rows]) == list(range(500))
    assert await db.fetchval("SELECT count(*) FROM notes") == 10


async def borrow(pool, n):
    async with pool.acquire() as db:
        assert not await db.fetchval("SELECT current_setting('app.tenant', true)")
        await db.execute(f"SET app.tenant = '{n}'")
        assert await db.fetchval("SELECT array_agg(DISTINCT tenant) FROM notes") == [n]


async def sessions(a, b):
    # The cached statement goes stale, and asyncpg prepares it again when it sees why.
    await a.execute("CREATE TABLE growing AS SELECT 1 AS one")
    assert len(await a.fetchrow("SELECT * FROM growing")) == 1
    await b.execute("ALTER TABLE growing ADD two int")
    assert len(await a.fetchrow("SELECT * FROM growing")) == 2

    news = asyncio.Queue()
    await a.add_listener("news", lambda _db, _pid, _channel, payload: news.put_nowait(payload))
    await b.execute("NOTIFY news, 'hello'")
    assert await news.get() == "hello"

    b.add_log_listener(lambda *_: sleeper.cancel())
    sleeper = asyncio.create_task(b.fetchval("SELECT announce_and_sleep()"))
    await asyncio.wait([sleeper])
    assert sleeper.cancelled()
    assert await b.fetchval("SELECT 1") == 1


async def share():
    clients = [await asyncpg.connect() for _ in range(CLIENTS)]
    await asyncio.gather(*(tenant(db, n) for n, db in enumerate(clients, 1)))
    async with asyncpg.create_pool() as pool:
        await asyncio.gather(*(borrow(pool, turn % CLIENTS + 1) for turn in range(40)))
    await sessions(*clients[:2])
    await asyncio.gather(*(db.close() for db in clients))


async def signal():
    caller, target, running = await asyncpg.connect(), await asyncpg.connect(), asyncio.Event()
    target.add_log_listener(lambda *_: running.set())
    sleeper = asyncio.create_task(target.fetchval("SELECT announce_and_sleep()"))
    await running.wait()
    assert await caller.fetchval("SELECT pg_cancel_backend($1)", target.get_server_pid())
    await asyncio.wait([sleeper])
    assert sleeper.exception().sqlstate == "57014"

    closed = asyncio.Event()
    target.add_termination_listener(lambda _: closed.set())
    assert await caller.fetchval("SELECT pg_terminate_backend($1)", target.get_server_pid())
    await closed.wait()


async def connect(name):
    await (await asyncpg.connect(database=name)).close()


async def transact(sql):
    async with pool.acquire() as db, db.transaction():
        await db.fetch(sql)


async def record(key):
    await once(pool, key, lambda db: db.execute("INSERT INTO ledger VALUES ($1)", key))


def blocking(command):
    return lambda *argument: loop.run_until_complete(command(*argument))


loop = asyncio.new_event_loop()
pool = loop.run_until_complete(asyncpg.create_pool(min_size=1, max_size=1, loop=loop))
obey(
    share=blocking(share),
    signal=blocking(signal),
    connect=blocking(connect),
    transact=blocking(transact),
    record=blocking(record),
)
