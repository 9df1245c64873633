//! The live check: a second process maps this one's buffers through gpumem, reads and writes them.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::native::{Core, Driver, IpcHandle};
use crate::layout::Layout;

/// The size of each buffer in the live checks.
pub const BUFFER_BYTES: usize = 2 << 20;

/// The call that a shared buffer comes from.
#[derive(Clone, Copy)]
pub enum Allocator {
    Nccl,
    Malloc,
}

/// A request to the peer, sent as one line of JSON. The peer answers with `null`, or with what went
/// wrong.
#[derive(Serialize, Deserialize)]
struct Request {
    handle: Vec<u8>,
    /// The value of every byte of the buffer. The peer replaces each with its complement.
    byte: u8,
}

/// The second process. Dropping this ends the process and waits for it.
pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    /// Starts the peer, and waits until it has a context on `device`.
    pub fn start(device: i32) -> Result<Peer> {
        let mut child = Command::new(env::current_exe()?)
            .args(["doctor-peer", &device.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a second process")?;
        let answers = BufReader::new(
            child
                .stdout
                .take()
                .context("no pipe from the second process")?,
        );
        let mut peer = Peer { child, answers };
        peer.answer()?;
        Ok(peer)
    }

    fn answer(&mut self) -> Result<()> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            bail!("the second process ended with {}", self.child.wait()?);
        }
        match serde_json::from_str::<Option<String>>(&line)? {
            None => Ok(()),
            Some(why) => bail!("in the second process, {why}"),
        }
    }

    /// Has the peer read and write a buffer from `allocator`. This is done twice, because the second
    /// buffer usually has the address of the first, and must not be taken for it.
    pub fn share(&mut self, driver: Driver, core: Core, allocator: Allocator) -> Result<()> {
        for byte in [0x5a, 0x3c] {
            let mut address = 0;
            match allocator {
                Allocator::Nccl => core.ok(core.ncclMemAlloc(&mut address, BUFFER_BYTES))?,
                Allocator::Malloc => driver
                    .ok(driver.cuMemAlloc_v2(&mut address, BUFFER_BYTES))
                    .context("cuMemAlloc")?,
            }
            self.exchange(driver, core, address, byte)?;
            match allocator {
                Allocator::Nccl => core.ok(core.ncclMemFree(address))?,
                Allocator::Malloc => driver
                    .ok(driver.cuMemFree_v2(address))
                    .context("cuMemFree")?,
            }
        }
        Ok(())
    }

    fn exchange(&mut self, driver: Driver, core: Core, address: usize, byte: u8) -> Result<()> {
        driver.fill(address, BUFFER_BYTES, byte)?;
        let mut handle = [0; 64];
        core.ok(core.gpumem_ipc_export(address, &mut handle))?;
        let request = serde_json::to_string(&Request {
            handle: handle.into(),
            byte,
        })?;
        writeln!(
            self.child
                .stdin
                .as_ref()
                .context("the second process has ended")?,
            "{request}"
        )?;
        self.answer()?;
        ensure!(
            driver.holds_only(address, BUFFER_BYTES, !byte)?,
            "what the second process wrote did not arrive"
        );
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // `wait` first closes the peer's input, which makes the peer exit.
        let _ = self.child.wait();
    }
}

/// Runs the peer until its input ends, as the hidden subcommand `doctor-peer`.
pub fn serve(device: i32) -> Result<ExitCode> {
    // The peer must end when the doctor gives up, even if it hangs in the driver.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (driver, core) = match join(device) {
        Ok(libraries) => libraries,
        Err(error) => return reply(Err(error)).map(|()| ExitCode::FAILURE),
    };
    reply(Ok(()))?;
    for line in io::stdin().lines() {
        reply(use_buffer(
            driver,
            core,
            device,
            serde_json::from_str(&line?)?,
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn reply(result: Result<()>) -> Result<()> {
    let why = result.err().map(|error| format!("{error:#}"));
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&why)?)?)
}

fn join(device: i32) -> Result<(Driver, Core)> {
    let (driver, core) = (Driver::load()?, Core::load(&Layout::find()?)?);
    driver.ok(driver.cuInit(0)).context("cuInit")?;
    driver.enter(device).context("creating a context")?;
    Ok((driver, core))
}

fn use_buffer(driver: Driver, core: Core, device: i32, request: Request) -> Result<()> {
    let handle =
        IpcHandle::try_from(request.handle).map_err(|_| anyhow!("a handle has 64 bytes"))?;
    let (mut base, mut size) = (0, 0);
    core.ok(core.gpumem_ipc_map(&handle, device, 0, &mut base, &mut size))?;
    ensure!(
        size >= BUFFER_BYTES && driver.holds_only(base, BUFFER_BYTES, request.byte)?,
        "the mapping shows other data"
    );
    driver.fill(base, BUFFER_BYTES, !request.byte)?;
    core.ok(core.gpumem_ipc_unmap(base))
}
