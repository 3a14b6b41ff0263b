"""The retry loop for asyncpg, as docs/drivers.md gives it."""

import asyncio
import random
from collections.abc import Awaitable, Callable

import asyncpg
from asyncpg.pool import PoolConnectionProxy

TRANSIENT = ("08", "40001", "40P01", "53", "55P03", "57P")
CLAIM = "INSERT INTO done (key) VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"
Work = Callable[[PoolConnectionProxy], Awaitable[object]]


async def once(pool: asyncpg.Pool, key: str, work: Work) -> None:
    for attempt in range(10):
        try:
            async with pool.acquire() as db, db.transaction():
                if await db.fetchval(CLAIM, key):
                    await work(db)
            return
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            # A closed or refused connection has no SQLSTATE.
            if attempt == 9 or not getattr(error, "sqlstate", "08").startswith(TRANSIENT):
                raise
        await asyncio.sleep(random.uniform(0.05, 0.1) * 2**attempt)
