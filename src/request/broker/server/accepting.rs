//! New connections, within the limit on descriptors.

use std::{io, mem};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::{Broker, Worker};
use crate::request::broker::client::Client;
use crate::request::broker::connection::Connection;
use crate::request::broker::notices::Topic;
use crate::request::broker::zmtp::Role;
use crate::request::broker::{PeerId, endpoint};

const ACCEPTS_PER_TURN: usize = 64;

impl Broker {
    pub(super) fn accept(&mut self, index: usize) -> io::Result<()> {
        let is_for_clients = index == self.listeners.len() - 1;
        for attempt in 0..ACCEPTS_PER_TURN {
            if is_for_clients && self.clients.len() + self.workers.len() >= self.max_peers {
                // Only at the first attempt is it certain that someone waits.
                if attempt > 0 {
                    break;
                }
                if !self.make_room_for_a_client() {
                    return self.listen(index, false);
                }
            }
            let (socket, address) = match endpoint::accept(&self.listeners[index]) {
                Ok(accepted) => accepted,
                Err(Errno::AGAIN) => break,
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                    self.warn(
                        Topic::Descriptors,
                        format!("cannot accept a connection: {error}"),
                    );
                    return self.listen(index, false);
                }
                // That connection broke while it waited.
                Err(_) => continue,
            };
            self.last_peer += 1;
            let id = self.last_peer;
            if is_for_clients {
                let connection = Connection::new(socket, id, Role::Router);
                self.clients
                    .insert(id, Client::new(self.now, connection, address));
                self.with_client(id, |_, _| true);
            } else {
                let connection = Connection::new(socket, id, Role::Dealer);
                self.workers.insert(
                    id,
                    Worker {
                        connection,
                        pool: index,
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
            self.idle.extend(idle_from.map(|moment| (moment, id)));
        }
    }

    /// Closes the connection that has been idle longest, of those that have not signed in.
    fn make_room_for_a_client(&mut self) -> bool {
        let limit = self.max_peers;
        self.warn(
            Topic::Descriptors,
            format!("is at its limit of {limit} connections: raise max_open_files"),
        );
        let Some(&(_, id)) = self.idle.first().filter(|(moment, _)| *moment <= self.now) else {
            return false;
        };
        self.scheduler.totals.connections_refused += 1;
        self.with_client(id, |_, _| false);
        true
    }

    /// Turns a listener on or off. The next tick turns it on again.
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
