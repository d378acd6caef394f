//! The server half of libpmix, loaded at run time so that building Anthill needs no PMIx. The
//! records and constants here are those of the PMIx standard's binary interface.
//!
//! libpmix keeps its state in globals, so a process can run only one server. Only the PMIx server
//! process uses this module.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use nix::libc;

type Status = c_int;
const SUCCESS: Status = 0;
const NOT_FOUND: Status = -46;
const NOT_SUPPORTED: Status = -47;
/// The call has succeeded, and its callback will not be called.
const ALREADY_SUCCEEDED: Status = -157;
const ALL_RANKS: u32 = u32::MAX - 1;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PmixError {
    #[error("{0}")]
    Load(String),
    #[error("libpmix's {0} failed with status {1}")]
    Call(&'static str, Status),
}

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_info_t`, which is a key and a tagged union.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: TaggedValue,
}

#[repr(C)]
struct TaggedValue {
    tag: u16,
    data: ValueData,
}

#[repr(C)]
union ValueData {
    text: *const c_char,
    number: u32,
    /// The size of the largest member that libpmix declares.
    _whole: [usize; 3],
}

pub(crate) enum Value {
    Text(CString),
    Number(u32),
    Rank(u32),
}

/// Copies as much of `text` as fits before a final zero byte.
fn padded<const LENGTH: usize>(text: &str) -> [u8; LENGTH] {
    let mut bytes = [0; LENGTH];
    let length = text.len().min(LENGTH - 1);
    bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
    bytes
}

/// The records point into `values`, which must outlive their use.
fn records(values: &[(&str, Value)]) -> Vec<Info> {
    let record = |(key, value): &(&str, Value)| {
        let (tag, data) = match value {
            Value::Text(text) => (3, ValueData { text: text.as_ptr() }),
            Value::Number(number) => (14, ValueData { number: *number }),
            Value::Rank(rank) => (40, ValueData { number: *rank }),
        };
        Info { key: padded(key), flags: 0, value: TaggedValue { tag, data } }
    };
    values.iter().map(record).collect()
}

type Context = *mut c_void;
type DoneCallback = Option<unsafe extern "C" fn(Status, Context)>;
type Release = Option<unsafe extern "C" fn(Context)>;
type DataCallback =
    Option<unsafe extern "C" fn(Status, *const u8, usize, Context, Release, Context)>;
type ExportCallback = unsafe extern "C" fn(Status, *const u8, usize, Context);

enum Callback {
    Done(DoneCallback),
    Data(DataCallback),
}

/// A call from libpmix that waits for an answer.
pub(crate) struct Completion {
    callback: Callback,
    context: Context,
}

// SAFETY: libpmix lets any thread complete a call, and moves the work to its own thread.
unsafe impl Send for Completion {}

impl Completion {
    /// Answers the call. `None` says that the requested data does not exist.
    pub(crate) fn finish(self, data: Option<Vec<u8>>) {
        unsafe extern "C" fn release(owner: Context) {
            // SAFETY: `owner` is the box that `finish` gave away, and libpmix releases it once.
            drop(unsafe { Box::from_raw(owner.cast::<Vec<u8>>()) });
        }
        let status = if data.is_some() { SUCCESS } else { NOT_FOUND };
        match self.callback {
            // SAFETY: libpmix gave this callback with this context, and it is called only once.
            Callback::Done(Some(done)) => unsafe { done(status, self.context) },
            Callback::Data(Some(deliver)) => {
                let data = Box::new(data.unwrap_or_default());
                let length = data.len();
                let start = if length == 0 { null() } else { data.as_ptr() };
                let owner = Box::into_raw(data).cast();
                // SAFETY: as above, and the bytes stay allocated until libpmix calls `release`.
                unsafe { deliver(status, start, length, self.context, Some(release), owner) }
            }
            Callback::Done(None) | Callback::Data(None) => {}
        }
    }
}

/// What libpmix asks of its host, or tells it.
pub(crate) enum Upcall {
    Connected {
        rank: u32,
    },
    Finalized {
        rank: u32,
        completion: Completion,
    },
    Abort {
        rank: u32,
        exit_code: i32,
    },
    /// This node's members of a fence have all arrived. No `ranks` means every rank.
    Fence {
        ranks: Vec<u32>,
        data: Vec<u8>,
        completion: Completion,
    },
    /// A rank here wants the data of a rank on another node.
    Fetch {
        rank: u32,
        completion: Completion,
    },
    /// The result of [`Library::export`].
    Exported {
        token: usize,
        data: Option<Vec<u8>>,
    },
}

struct Host {
    namespace: [u8; 256],
    handler: Box<dyn Fn(Upcall) + Send + Sync>,
}

static HOST: OnceLock<Host> = OnceLock::new();

fn deliver(upcall: Upcall) -> Status {
    let Some(host) = HOST.get() else { return NOT_SUPPORTED };
    (host.handler)(upcall);
    SUCCESS
}

impl Process {
    fn is_in_step(&self) -> bool {
        // The bytes after the name's end are arbitrary.
        let name = CStr::from_bytes_until_nul;
        HOST.get().is_some_and(|host| name(&host.namespace) == name(&self.namespace))
    }
}

/// # Safety
///
/// `start` must be null, or point to `length` items that outlive the slice.
unsafe fn items<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller promises it.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

extern "C" fn on_connected(process: &Process, _: Context, _: DoneCallback, _: Context) -> Status {
    deliver(Upcall::Connected { rank: process.rank });
    ALREADY_SUCCEEDED
}

extern "C" fn on_finalized(
    process: &Process,
    _: Context,
    done: DoneCallback,
    context: Context,
) -> Status {
    let completion = Completion { callback: Callback::Done(done), context };
    deliver(Upcall::Finalized { rank: process.rank, completion })
}

/// The call is never completed, so the rank waits until the step's end kills it.
extern "C" fn on_abort(
    process: &Process,
    _: Context,
    exit_code: c_int,
    _message: *const c_char,
    _targets: *const Process,
    _: usize,
    _: DoneCallback,
    _: Context,
) -> Status {
    deliver(Upcall::Abort { rank: process.rank, exit_code })
}

unsafe extern "C" fn on_fence(
    members: *const Process,
    count: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    length: usize,
    done: DataCallback,
    context: Context,
) -> Status {
    // SAFETY: libpmix passes arrays of these lengths, which last for the call.
    let (members, data) = unsafe { (items(members, count), items(data, length)) };
    if !members.iter().all(Process::is_in_step) {
        return NOT_SUPPORTED;
    }
    let mut ranks: Vec<u32> = members.iter().map(|member| member.rank).collect();
    if ranks.contains(&ALL_RANKS) {
        ranks.clear();
    }
    let completion = Completion { callback: Callback::Data(done), context };
    deliver(Upcall::Fence { ranks, data: data.to_vec(), completion })
}

extern "C" fn on_fetch(
    process: &Process,
    _: *const Info,
    _: usize,
    done: DataCallback,
    context: Context,
) -> Status {
    if !process.is_in_step() {
        return NOT_FOUND;
    }
    let completion = Completion { callback: Callback::Data(done), context };
    deliver(Upcall::Fetch { rank: process.rank, completion })
}

/// libpmix itself removes the files that a rank registers for cleanup, such as Open MPI's shared
/// memory, but only if its host has this function.
extern "C" fn on_job_control(
    _requester: *const Process,
    _targets: *const Process,
    _: usize,
    _: *const Info,
    _: usize,
    _callback: Context,
    _: Context,
) -> Status {
    NOT_SUPPORTED
}

unsafe extern "C" fn on_exported(status: Status, data: *const u8, length: usize, token: Context) {
    // SAFETY: libpmix passes this many bytes, which last for the call.
    let data = (status == SUCCESS).then(|| unsafe { items(data, length) }.to_vec());
    deliver(Upcall::Exported { token: token.addr(), data });
}

/// `pmix_server_module_t`, which is a table of functions. It has room for those that later
/// releases append, and libpmix refuses the requests whose function is null.
fn host_functions() -> [*const c_void; 64] {
    let mut table = [null(); 64];
    table[0] = on_connected as *const c_void;
    table[1] = on_finalized as *const c_void;
    table[2] = on_abort as *const c_void;
    table[3] = on_fence as *const c_void;
    table[4] = on_fetch as *const c_void;
    table[19] = on_job_control as *const c_void;
    table
}

fn check(function: &'static str, status: Status) -> Result<(), PmixError> {
    match status {
        SUCCESS | ALREADY_SUCCEEDED => Ok(()),
        _ => Err(PmixError::Call(function, status)),
    }
}

fn load_error() -> PmixError {
    // SAFETY: `dlerror` returns null, or a string that lasts until this thread's next call.
    let text = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    PmixError::Load(text.unwrap_or_default().to_string_lossy().into())
}

/// # Safety
///
/// `handle` must come from `dlopen`, and `Function` must be the named function's type.
unsafe fn function<Function>(handle: *mut c_void, name: &CStr) -> Result<Function, PmixError> {
    // SAFETY: the caller promises a valid handle.
    let address = unsafe { libc::dlsym(handle, name.as_ptr()) };
    if address.is_null() {
        return Err(load_error());
    }
    // SAFETY: the caller promises the type, and the library is never unloaded.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

pub(crate) struct Library {
    namespace: [u8; 256],
    version: unsafe extern "C" fn() -> *const c_char,
    init: unsafe extern "C" fn(*mut *const c_void, *mut Info, usize) -> Status,
    register_namespace:
        unsafe extern "C" fn(*const u8, c_int, *mut Info, usize, DoneCallback, Context) -> Status,
    register_client:
        unsafe extern "C" fn(&Process, u32, u32, Context, DoneCallback, Context) -> Status,
    setup_fork: unsafe extern "C" fn(&Process, &mut *mut *const c_char) -> Status,
    export: unsafe extern "C" fn(&Process, ExportCallback, Context) -> Status,
    finalize: unsafe extern "C" fn() -> Status,
}

impl Library {
    /// Loads libpmix, to serve the ranks of one namespace.
    pub(crate) fn load(file: &CStr, namespace: &str) -> Result<Self, PmixError> {
        // SAFETY: the library is the job's own or the system's, and runs with only the job's rights.
        // Its symbols are global because its plugins look them up.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        if handle.is_null() {
            return Err(load_error());
        }
        // SAFETY: each field has the type that the standard gives to the function.
        unsafe {
            Ok(Self {
                namespace: padded(namespace),
                version: function(handle, c"PMIx_Get_version")?,
                init: function(handle, c"PMIx_server_init")?,
                register_namespace: function(handle, c"PMIx_server_register_nspace")?,
                register_client: function(handle, c"PMIx_server_register_client")?,
                setup_fork: function(handle, c"PMIx_server_setup_fork")?,
                export: function(handle, c"PMIx_server_dmodex_request")?,
                finalize: function(handle, c"PMIx_server_finalize")?,
            })
        }
    }

    fn process(&self, rank: u32) -> Process {
        Process { namespace: self.namespace, rank }
    }

    /// Wraps a list of nodes or ranks in an encoding that this release of libpmix reads. Its own
    /// encoders may compress the list, and their result is then no longer a C string.
    pub(crate) fn encode_map(&self, list: &str) -> String {
        // SAFETY: the call takes nothing, and returns a constant string.
        let version = unsafe { CStr::from_ptr((self.version)()) };
        match version.to_bytes().iter().find(|byte| byte.is_ascii_digit()) {
            Some(b'2' | b'3') => format!("pmix[{list}]"),
            _ => format!("raw:{list}"),
        }
    }

    /// Starts the server. `handler` is called on libpmix's own thread.
    pub(crate) fn start(
        &self,
        settings: &[(&str, Value)],
        handler: impl Fn(Upcall) + Send + Sync + 'static,
    ) -> Result<(), PmixError> {
        HOST.get_or_init(|| Host { namespace: self.namespace, handler: Box::new(handler) });
        let mut settings = records(settings);
        let mut functions = host_functions();
        // SAFETY: the arrays outlive the call, and libpmix copies what it keeps.
        let status =
            unsafe { (self.init)(functions.as_mut_ptr(), settings.as_mut_ptr(), settings.len()) };
        check("PMIx_server_init", status)
    }

    /// Describes the namespace, and lets this user's processes connect as the given ranks.
    pub(crate) fn register(
        &self,
        facts: &[(&str, Value)],
        ranks: std::ops::Range<u32>,
    ) -> Result<(), PmixError> {
        let mut facts = records(facts);
        let name = self.namespace.as_ptr();
        let count = ranks.len() as c_int;
        // SAFETY: without a callback the call blocks, so its arguments outlive their use.
        let status = unsafe {
            (self.register_namespace)(
                name,
                count,
                facts.as_mut_ptr(),
                facts.len(),
                None,
                null_mut(),
            )
        };
        check("PMIx_server_register_nspace", status)?;
        let uid = nix::unistd::geteuid().as_raw();
        let gid = nix::unistd::getegid().as_raw();
        for rank in ranks {
            let process = self.process(rank);
            // SAFETY: as above.
            let status =
                unsafe { (self.register_client)(&process, uid, gid, null_mut(), None, null_mut()) };
            check("PMIx_server_register_client", status)?;
        }
        Ok(())
    }

    /// The environment that libpmix would give to a rank, as `NAME=VALUE` strings.
    pub(crate) fn environment(&self, rank: u32) -> Result<Vec<String>, PmixError> {
        let mut next = null_mut();
        // SAFETY: libpmix takes a null list as an empty one, and replaces it.
        check("PMIx_server_setup_fork", unsafe {
            (self.setup_fork)(&self.process(rank), &mut next)
        })?;
        let mut variables = Vec::new();
        // SAFETY: the list holds C strings and ends with a null pointer. It is never freed.
        unsafe {
            while !next.is_null() && !(*next).is_null() {
                variables.push(CStr::from_ptr(*next).to_string_lossy().into());
                next = next.add(1);
            }
        }
        Ok(variables)
    }

    /// Asks for a local rank's data, which arrives as [`Upcall::Exported`] once the rank has
    /// committed it.
    pub(crate) fn export(&self, rank: u32, token: usize) -> Result<(), PmixError> {
        let token = std::ptr::without_provenance_mut(token);
        // SAFETY: libpmix copies the process, and only hands the token back.
        let status = unsafe { (self.export)(&self.process(rank), on_exported, token) };
        check("PMIx_server_dmodex_request", status)
    }

    /// Stops the server, which removes the files that ranks registered for cleanup.
    pub(crate) fn finish(self) {
        // SAFETY: the call takes nothing, and the library is not used afterwards.
        unsafe { (self.finalize)() };
    }
}
