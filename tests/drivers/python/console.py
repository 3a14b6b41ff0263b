"""Uses riprap's console as tests/e2e/drivers/console.rs describes. The argument names a driver."""

import asyncio
import sys


def with_cursor(connection, cursor, errors):
    """The connection begins its transactions implicitly, as it does by default."""

    def show(what):
        cursor.execute(f"SHOW {what};")
        return [
            dict(zip((column.name for column in cursor.description), row, strict=True))
            for row in cursor
        ]

    try:
        show("nonsense")
        raise AssertionError("no error")
    except errors.SyntaxError:
        connection.rollback()
    # Often enough that psycopg 3 prepares them.
    for _ in range(7):
        stats, holder = show("STATS")[0], show("CLIENTS")[0]
    connection.rollback()
    cursor.execute(f"KILL_CLIENT {holder['id']}")
    connection.commit()
    connection.close()
    print(stats["total_sent"], holder["application_name"], holder["held_seconds"] >= 0)


async def with_asyncpg():
    import asyncpg

    async with asyncpg.create_pool(min_size=1, max_size=1) as pool:
        try:
            await pool.fetch("SHOW nonsense")
            raise AssertionError("no error")
        except asyncpg.PostgresSyntaxError:
            pass
        async with pool.acquire() as connection, connection.transaction():
            stats = await connection.fetchrow("SHOW STATS")
            holder = [client async for client in connection.cursor("SHOW CLIENTS", prefetch=1)][0]
        await pool.execute(f"KILL_CLIENT {holder['id']}")
    print(f"{stats['total_sent']:f}", holder["application_name"], holder["held_seconds"] >= 0)


if sys.argv[1] == "asyncpg":
    asyncio.run(with_asyncpg())
elif sys.argv[1] == "psycopg2":
    import psycopg2.errors

    db = psycopg2.connect("")
    with_cursor(db, db.cursor(), psycopg2.errors)
else:
    import psycopg

    db = psycopg.connect()
    with_cursor(db, db.cursor(binary=sys.argv[1] == "psycopg_binary"), psycopg.errors)
