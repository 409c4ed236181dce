//! A network between a client and a server on loopback, which fails when it is told to.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    Clear,
    /// Requests arrive, but the connection is cut at each of the next so many replies.
    CutsReplies(usize),
    /// Requests arrive, and replies wait.
    HoldsReplies,
    /// Nothing arrives.
    Down,
}

pub struct Relay {
    pub address: SocketAddr,
    weather: Arc<Mutex<Weather>>,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let weather = Arc::new(Mutex::new(Weather::Clear));
        let relay = Relay { address: listener.local_addr().unwrap(), weather: weather.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(server) else { continue };
                for (from, to, is_reply) in [(&near, &far, false), (&far, &near, true)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let weather = weather.clone();
                    thread::spawn(move || carry(from, to, is_reply, &weather));
                }
            }
        });
        relay
    }

    pub fn set(&self, weather: Weather) {
        *self.weather.lock().unwrap() = weather;
    }

    pub fn is(&self, weather: Weather) -> bool {
        *self.weather.lock().unwrap() == weather
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_reply: bool, weather: &Mutex<Weather>) {
    to.set_nodelay(true).unwrap();
    let mut bytes = [0; 1 << 14];
    while let Ok(count @ 1..) = from.read(&mut bytes) {
        super::until(|| !is_reply || *weather.lock().unwrap() != Weather::HoldsReplies);
        match &mut *weather.lock().unwrap() {
            Weather::Down => break,
            Weather::CutsReplies(left @ 1..) if is_reply => {
                *left -= 1;
                break;
            }
            _ => {}
        }
        if to.write_all(&bytes[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}
