//! One client's connection to the console, from the end of its login. pgwire speaks the protocol.

use std::fmt::Debug;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{Sink, SinkExt, StreamExt, stream};
use pgwire::api::portal::{Format, Portal};
use pgwire::api::query::{ExtendedQueryHandler, send_ready_for_query};
use pgwire::api::results::{FieldInfo, QueryResponse, Response, Tag};
use pgwire::api::stmt::QueryParser;
use pgwire::api::store::PortalStore;
use pgwire::api::{ClientInfo, ClientPortalStore, DefaultClient, NoopHandler, PgWireConnectionState, Type};
use pgwire::error::{ErrorInfo, PgWireError, PgWireResult};
use pgwire::messages::data::RowDescription;
use pgwire::messages::response::{EmptyQueryResponse, TransactionStatus};
use pgwire::messages::startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey};
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message, ProtocolVersion};
use pgwire::tokio::server::{PgWireMessageServerCodec, process_message};
use tokio::io::{AsyncReadExt, Chain, Join, ReadHalf, Take, WriteHalf};
use tokio::time::{sleep, timeout};
use tokio_util::codec::Framed;

use super::command::Command;
use super::error::{error, error_with_hint, fatal};
use super::execute::{Executor, Outcome};
use super::prepared::Prepared;
use super::{parameters, table};
use crate::net::{ClientAddress, Stream};
use crate::postgres::wire::{Notice, SqlState, text};
use crate::postgres::{ConsoleClient, ConsolePermit};

/// How much is read for one message. pgwire alone would read a gigabyte.
const MAX_MESSAGE: u64 = 64 * 1024;
/// How long a client that must go may take over its current command. A reload that changes the token must still reach
/// the peers.
const GRACE: Duration = Duration::from_secs(15);
/// How long a client gets to read its last error.
const LINGER: Duration = Duration::from_secs(1);
/// How much it may send meanwhile.
const MAX_LINGER_BYTES: u64 = 1024 * 1024;

type Reader = Take<Chain<Cursor<Vec<u8>>, ReadHalf<Stream>>>;
type Socket = Framed<Join<Reader, WriteHalf<Stream>>, PgWireMessageServerCodec<Command>>;

struct Session {
    socket: Socket,
    prepared: Prepared,
    handler: Arc<Handler>,
}

struct Handler {
    executor: Executor,
    permit: ConsolePermit,
    address: ClientAddress,
}

struct Parser;

pub async fn run(ConsoleClient { stream, unsent, unread, address, permit }: ConsoleClient, executor: Executor) {
    tracing::debug!(%address, "logged a client in to the console");
    let mut client = DefaultClient::new((address.host(), address.port().unwrap_or(0)).into(), stream.is_tls());
    (client.state, client.protocol_version) = (PgWireConnectionState::ReadyForQuery, ProtocolVersion::PROTOCOL3_0);
    let (reader, writer) = tokio::io::split(stream);
    let stream = tokio::io::join(Cursor::new(unread).chain(reader).take(MAX_MESSAGE), writer);
    let mut socket = Framed::new(stream, PgWireMessageServerCodec::new(client));
    socket.write_buffer_mut().extend_from_slice(&unsent);

    let handler = Arc::new(Handler { executor, permit, address });
    let mut session = Session { socket, prepared: Prepared::new(), handler: handler.clone() };
    let overdue = async {
        handler.permit.revoked().await;
        sleep(GRACE).await;
    };
    tokio::select! {
        outcome = session.serve() => if let Err(error) = outcome {
            let _ = timeout(LINGER, session.close(error)).await;
        },
        () = overdue => {}
    }
}

impl Session {
    async fn serve(&mut self) -> PgWireResult<()> {
        self.greet().await?;
        while let Some(message) = self.next().await? {
            let is_extended = message.is_extended_query();
            match self.answer(message).await {
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => self.report(error, is_extended).await?,
                Ok(()) => {}
            }
        }
        Ok(self.socket.close().await?)
    }

    async fn greet(&mut self) -> PgWireResult<()> {
        let (socket, key) = (&mut self.socket, self.handler.permit.key());
        socket.feed(Reply::Authentication(Authentication::Ok)).await?;
        for (name, value) in parameters::REPORTED {
            socket.feed(Reply::ParameterStatus(ParameterStatus::new(name.into(), value.into()))).await?;
        }
        socket.feed(Reply::BackendKeyData(BackendKeyData::new(key.pid, SecretKey::I32(key.secret)))).await?;
        send_ready_for_query(socket, TransactionStatus::Idle).await
    }

    /// `None` once the client has left.
    async fn next(&mut self) -> PgWireResult<Option<Message>> {
        self.socket.get_mut().reader_mut().set_limit(MAX_MESSAGE);
        let message = tokio::select! {
            biased;
            why = self.handler.permit.revoked() => return Err(fatal(why.code(), text(why.field(Notice::MESSAGE)))),
            message = self.socket.next() => message,
        };
        match message {
            None | Some(Ok(Message::Terminate(_))) => Ok(None),
            Some(Ok(message)) => Ok(Some(message)),
            Some(Err(_)) if self.socket.get_ref().reader().limit() == 0 => Err(fatal(
                SqlState::LIMIT_EXCEEDED,
                format!("the console takes messages of at most {MAX_MESSAGE} bytes"),
            )),
            Some(Err(why)) => Err(fatal(SqlState::PROTOCOL_VIOLATION, why.to_string())),
        }
    }

    async fn answer(&mut self, mut message: Message) -> PgWireResult<()> {
        if !matches!(self.socket.state(), PgWireConnectionState::AwaitingSync) {
            if let Message::Query(query) = &message {
                return self.answer_query(&query.query).await;
            }
            self.prepared.admit(&mut message, self.socket.portal_store())?;
        }
        let unused = || Arc::new(NoopHandler);
        process_message(message, &mut self.socket, unused(), unused(), self.handler.clone(), unused(), unused()).await
    }

    /// Sends each statement's answer before it runs the next, where pgwire's handler would collect them all.
    async fn answer_query(&mut self, query: &str) -> PgWireResult<()> {
        let (socket, commands) = (&mut self.socket, Command::parse_all(query)?);
        if commands.is_empty() {
            socket.feed(Reply::EmptyQueryResponse(EmptyQueryResponse::new())).await?;
        }
        for command in commands {
            let Outcome { mut tag, rows, .. } = self.handler.execute(socket, &command).await?;
            let fields = table::fields(&command.columns(), &Format::UnifiedText);
            if !fields.is_empty() {
                socket
                    .feed(Reply::RowDescription(RowDescription::new(fields.iter().map(Into::into).collect())))
                    .await?;
            }
            for row in rows {
                socket.feed(Reply::DataRow(table::encode(&row, &fields))).await?;
                tokio::task::consume_budget().await;
            }
            match command {
                Command::Begin => socket.set_transaction_status(TransactionStatus::Transaction),
                Command::End(_) => socket.set_transaction_status(TransactionStatus::Idle),
                Command::Constant { tag: "SELECT", .. } => tag = "SELECT 1",
                _ => {}
            }
            socket.feed(Reply::CommandComplete(Tag::new(tag).into())).await?;
        }
        send_ready_for_query(socket, socket.transaction_status()).await
    }

    /// An error aborts nothing here, so the transaction status stays as it is.
    async fn report(&mut self, error: PgWireError, is_extended: bool) -> PgWireResult<()> {
        let socket = &mut self.socket;
        socket.send(Reply::ErrorResponse(ErrorInfo::from(error).into())).await?;
        if is_extended {
            socket.set_state(PgWireConnectionState::AwaitingSync);
            return Ok(());
        }
        send_ready_for_query(socket, socket.transaction_status()).await
    }

    /// Closing with unread input would reset the connection, and could destroy the error.
    async fn close(&mut self, error: PgWireError) -> PgWireResult<()> {
        self.socket.feed(Reply::ErrorResponse(ErrorInfo::from(error).into())).await?;
        self.socket.close().await?;
        let reader = self.socket.get_mut().reader_mut();
        reader.set_limit(MAX_LINGER_BYTES);
        tokio::io::copy(reader, &mut tokio::io::sink()).await?;
        Ok(())
    }
}

impl Handler {
    /// Runs `command`, and sends its notices.
    async fn execute<C>(&self, client: &mut C, command: &Command) -> PgWireResult<Outcome>
    where
        C: Sink<Reply> + Unpin,
        PgWireError: From<C::Error>,
    {
        let cancelled = async {
            self.permit.cancelled().await;
            let hint = "The pause has begun, and lasts until RESUME or until its time is up.";
            error_with_hint(SqlState::QUERY_CANCELED, "canceling statement due to user request", hint)
        };
        // Only a pause waits for long, and another command must not be left half done.
        let mut outcome = tokio::select! {
            outcome = self.executor.execute(command, self.address) => outcome?,
            error = cancelled, if command.is_pause() => return Err(error),
        };
        for notice in outcome.notices.drain(..) {
            client.feed(Reply::NoticeResponse(notice.into())).await?;
        }
        Ok(outcome)
    }
}

#[async_trait]
impl ExtendedQueryHandler for Handler {
    type Statement = Command;
    type QueryParser = Parser;

    fn query_parser(&self) -> Arc<Parser> {
        Arc::new(Parser)
    }

    async fn do_query<C>(&self, client: &mut C, portal: &Portal<Command>, _max_rows: usize) -> PgWireResult<Response>
    where
        C: ClientInfo + ClientPortalStore + Sink<Reply> + Unpin + Send + Sync,
        C::PortalStore: PortalStore<Statement = Command>,
        C::Error: Debug,
        PgWireError: From<C::Error>,
    {
        let command = &portal.statement.statement;
        let Outcome { tag, rows, .. } = self.execute(client, command).await?;
        let fields = Arc::new(table::fields(&command.columns(), &portal.result_column_format));
        Ok(match command {
            Command::Begin => Response::TransactionStart(Tag::new(tag)),
            Command::End(_) => Response::TransactionEnd(Tag::new(tag)),
            _ if fields.is_empty() => Response::Execution(Tag::new(tag)),
            _ => {
                let schema = fields.clone();
                let rows = stream::iter(rows).then(move |row| {
                    let row = table::encode(&row, &fields);
                    async { Ok(tokio::task::coop::cooperative(std::future::ready(row)).await) }
                });
                let mut response = QueryResponse::new(schema, rows);
                response.set_command_tag(tag);
                Response::Query(response)
            }
        })
    }
}

#[async_trait]
impl QueryParser for Parser {
    type Statement = Command;

    async fn parse_sql<C>(&self, _client: &C, sql: &str, _types: &[Option<Type>]) -> PgWireResult<Option<Command>>
    where
        C: ClientInfo + Unpin + Send + Sync,
    {
        let mut commands = Command::parse_all(sql)?;
        if commands.len() > 1 {
            return Err(error(SqlState::SYNTAX_ERROR, "cannot insert multiple commands into a prepared statement"));
        }
        Ok(commands.pop())
    }

    fn get_parameter_types(&self, _command: &Command) -> PgWireResult<Vec<Type>> {
        Ok(Vec::new())
    }

    fn get_result_schema(&self, command: &Command, formats: Option<&Format>) -> PgWireResult<Vec<FieldInfo>> {
        Ok(table::fields(&command.columns(), formats.unwrap_or(&Format::UnifiedText)))
    }
}
