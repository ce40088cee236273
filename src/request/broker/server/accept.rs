//! Accepts connections, and closes idle ones to stay within the limit on open files.

use std::{io, mem};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::client::Client;
use super::log_throttle::Topic;
use super::{Broker, Worker};
use crate::request::broker::net::zmtp::SocketType;
use crate::request::broker::net::{Connection, accept};
use crate::request::broker::peer_id::PeerId;

const ACCEPTS_PER_TURN: usize = 64;

impl Broker {
    /// Accepts the pending connections of the listener at `index`.
    pub(super) fn accept(&mut self, index: usize) -> io::Result<()> {
        let is_for_clients = index == self.listeners.len() - 1;
        for attempt in 0..ACCEPTS_PER_TURN {
            if is_for_clients && self.clients.len() + self.workers.len() >= self.max_peers {
                // Close an idle client only for a connection that is known to be pending. After the
                // first attempt, there may be none.
                if attempt > 0 {
                    break;
                }
                if !self.close_idle_client() {
                    return self.listen(index, false);
                }
            }
            let (socket, address) = match accept(&self.listeners[index]) {
                Ok(accepted) => accepted,
                Err(Errno::AGAIN) => break,
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                    self.warn(
                        Topic::Descriptors,
                        format!("cannot accept a connection: {error}"),
                    );
                    return self.listen(index, false);
                }
                // The connection broke while it was in the listen backlog.
                Err(_) => continue,
            };
            self.last_peer += 1;
            let id = self.last_peer;
            if is_for_clients {
                let connection = Connection::new(socket, id, SocketType::Router);
                self.clients
                    .insert(id, Client::new(self.now, connection, address));
                self.with_client(id, |_, _| true);
            } else {
                let connection = Connection::new(socket, id, SocketType::Dealer);
                self.workers.insert(
                    id,
                    Worker {
                        connection,
                        pool: index,
                        pid: None,
                        opened_at: self.now,
                    },
                );
                self.with_worker(id, |_, _| Ok(()));
            }
        }
        Ok(())
    }

    /// Brings a client's entry in `idle` up to date.
    pub(super) fn update_idle(&mut self, id: PeerId, client: &mut Client) {
        let idle_from = client
            .idle_from()
            .filter(|_| !self.scheduler.is_awaited_by(id));
        if idle_from != client.listed_as_idle {
            if let Some(before) = mem::replace(&mut client.listed_as_idle, idle_from) {
                self.idle.remove(&(before, id));
            }
            self.idle.extend(idle_from.map(|time| (time, id)));
        }
    }

    /// Closes the longest-idle connection that has not signed in, and returns whether there was
    /// one.
    fn close_idle_client(&mut self) -> bool {
        let limit = self.max_peers;
        self.warn(
            Topic::Descriptors,
            format!("is at its limit of {limit} connections: raise max_open_files"),
        );
        let Some(&(_, id)) = self.idle.first().filter(|(time, _)| *time <= self.now) else {
            return false;
        };
        self.scheduler.totals.connections_refused += 1;
        self.with_client(id, |_, _| false);
        true
    }

    /// Starts or stops polling a listener. Each tick starts polling all listeners again.
    pub(super) fn listen(&self, index: usize, is_on: bool) -> io::Result<()> {
        let interest = if is_on {
            EventFlags::IN
        } else {
            EventFlags::empty()
        };
        let data = EventData::new_u64(index as PeerId);
        Ok(epoll::modify(
            &self.poller,
            &self.listeners[index],
            data,
            interest,
        )?)
    }
}
