//! Channel binding, which ties an exchange to the server's certificate so that nobody in between can relay it.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binding<'a> {
    /// The client cannot bind the channel, or will not.
    None,
    /// The client would have, but the server did not offer it. A server that did knows that its offer was removed.
    NotOffered,
    /// With the hash of the server's certificate.
    EndPoint(&'a [u8]),
}

impl Binding<'_> {
    /// How the client's first message begins.
    pub(super) fn header(self) -> &'static str {
        match self {
            Self::None => "n,,",
            Self::NotOffered => "y,,",
            Self::EndPoint(_) => "p=tls-server-end-point,,",
        }
    }

    /// What the client's final message has as `c`, in base64.
    pub(super) fn data(self) -> Vec<u8> {
        let hash = if let Self::EndPoint(hash) = self { hash } else { &[] };
        [self.header().as_bytes(), hash].concat()
    }
}
