use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use tokio::sync::broadcast;

use super::{Definition, Resource, Waker};

/// How far a watcher may fall behind before its watch fails.
const WATCH_BACKLOG: usize = 256;

trait Spec: Any + Send + Sync {
    fn to_json(&self) -> serde_json::Result<serde_json::Value>;
}

impl<R: Resource> Spec for R {
    fn to_json(&self) -> serde_json::Result<serde_json::Value> {
        serde_json::to_value(self)
    }
}

/// One resource, whatever its type.
#[derive(Clone)]
pub struct Entry {
    pub id: String,
    pub version: u64,
    pub created: SystemTime,
    pub updated: SystemTime,
    spec: Arc<dyn Spec>,
}

impl Entry {
    pub fn spec<R: Resource>(&self) -> Option<Arc<R>> {
        let spec: Arc<dyn Any + Send + Sync> = self.spec.clone();
        spec.downcast().ok()
    }

    pub fn to_json(&self) -> serde_json::Result<serde_json::Value> {
        self.spec.to_json()
    }
}

#[derive(Clone)]
pub enum Change {
    Created(Entry),
    Updated(Entry),
    Destroyed(Entry),
}

struct Table {
    definition: Definition,
    entries: BTreeMap<String, Entry>,
    readers: Vec<Waker>,
    /// Made for the first watcher: most types never have one, and a channel takes its room at once.
    watchers: Option<broadcast::Sender<Change>>,
}

impl Table {
    fn announce(&mut self, change: Change) {
        self.readers.retain(Waker::wake_if_awaited);
        if self.watchers.as_ref().is_some_and(|watchers| watchers.send(change).is_err()) {
            self.watchers = None;
        }
    }
}

/// Every resource of the node. Clones share one store.
#[derive(Clone, Default)]
pub struct Store {
    tables: Arc<Mutex<BTreeMap<&'static str, Table>>>,
}

impl Store {
    fn tables(&self) -> MutexGuard<'_, BTreeMap<&'static str, Table>> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_table<T>(&self, definition: Definition, work: impl FnOnce(&mut Table) -> T) -> T {
        let empty = || Table { definition, entries: BTreeMap::new(), readers: Vec::new(), watchers: None };
        work(self.tables().entry(definition.type_name).or_insert_with(empty))
    }

    /// Makes the type known to clients before it has an item.
    pub fn register<R: Resource>(&self) {
        self.with_table(R::DEFINITION, |_| ());
    }

    pub fn get<R: Resource>(&self, id: &str) -> Option<Arc<R>> {
        self.with_table(R::DEFINITION, |table| table.entries.get(id)?.spec())
    }

    /// Ids and values, in order of id.
    pub fn list<R: Resource>(&self) -> Vec<(String, Arc<R>)> {
        let typed = |entry: Entry| Some((entry.id.clone(), entry.spec()?));
        self.entries(R::DEFINITION).into_iter().filter_map(typed).collect()
    }

    /// Creates or replaces. Storing an equal value wakes nobody.
    pub fn put<R: Resource>(&self, id: &str, spec: R) {
        self.with_table(R::DEFINITION, |table| {
            let old = table.entries.get(id);
            if old.and_then(Entry::spec::<R>).is_some_and(|old| *old == spec) {
                return;
            }
            let now = SystemTime::now();
            let (version, created) = old.map_or((1, now), |old| (old.version + 1, old.created));
            let entry = Entry { id: id.to_owned(), version, created, updated: now, spec: Arc::new(spec) };
            let change = match table.entries.insert(id.to_owned(), entry.clone()) {
                Some(_) => Change::Updated(entry),
                None => Change::Created(entry),
            };
            table.announce(change);
        });
    }

    pub fn remove<R: Resource>(&self, id: &str) {
        self.with_table(R::DEFINITION, |table| {
            if let Some(entry) = table.entries.remove(id) {
                table.announce(Change::Destroyed(entry));
            }
        });
    }

    /// Leaves exactly these items of the type.
    pub fn replace_all<R: Resource>(&self, items: impl IntoIterator<Item = (String, R)>) {
        let items: BTreeMap<String, R> = items.into_iter().collect();
        for stale in self.entries(R::DEFINITION).iter().filter(|entry| !items.contains_key(&entry.id)) {
            self.remove::<R>(&stale.id);
        }
        for (id, spec) in items {
            self.put(&id, spec);
        }
    }

    /// Waits until `find` gives something. It is asked now and after each change to an `R`.
    pub async fn wait_for<R: Resource, T>(&self, mut find: impl FnMut(&Store) -> Option<T>) -> T {
        let waker = Waker::default();
        self.wake_on_change(R::DEFINITION, &waker);
        loop {
            if let Some(found) = find(self) {
                return found;
            }
            waker.woken().await;
        }
    }

    pub(super) fn wake_on_change(&self, definition: Definition, waker: &Waker) {
        self.with_table(definition, |table| {
            table.readers.retain(Waker::is_awaited);
            table.readers.push(waker.clone());
        });
    }

    pub fn definitions(&self) -> Vec<Definition> {
        self.tables().values().map(|table| table.definition).collect()
    }

    pub fn entries(&self, definition: Definition) -> Vec<Entry> {
        self.with_table(definition, |table| table.entries.values().cloned().collect())
    }

    /// The items of a type and every change after them, with no gap between the two.
    pub fn watch(&self, definition: Definition) -> (Vec<Entry>, broadcast::Receiver<Change>) {
        self.with_table(definition, |table| {
            let watchers = table.watchers.get_or_insert_with(|| broadcast::Sender::new(WATCH_BACKLOG));
            (table.entries.values().cloned().collect(), watchers.subscribe())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Serialize)]
    struct Number(u32);

    impl Resource for Number {
        const DEFINITION: Definition = Definition::new("test", "Numbers.test", "Number");
    }

    #[test]
    fn a_watch_sees_each_real_change_once() {
        let store = Store::default();
        store.put("a", Number(1));
        let (before, mut changes) = store.watch(Number::DEFINITION);
        assert_eq!(before.len(), 1);

        store.put("a", Number(1));
        store.put("a", Number(2));
        store.replace_all([("b".to_owned(), Number(3))]);

        assert!(matches!(changes.try_recv(), Ok(Change::Updated(entry)) if entry.version == 2));
        assert!(matches!(changes.try_recv(), Ok(Change::Destroyed(entry)) if entry.id == "a"));
        assert!(matches!(changes.try_recv(), Ok(Change::Created(entry)) if entry.id == "b"));
        assert!(changes.try_recv().is_err());
        assert_eq!(store.list::<Number>(), [("b".to_owned(), Arc::new(Number(3)))]);
    }
}
