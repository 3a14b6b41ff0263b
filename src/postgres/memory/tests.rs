use std::task::{Wake, Waker};

use super::*;

const MIB: usize = 1024 * 1024;

struct Client {
    account: Account,
    held: Held,
    is_woken: Arc<Flag>,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Client {
    fn holding(budget: &Arc<Budget>, required: usize, optional: usize) -> Self {
        let mut client =
            Self { account: Account::new(budget.clone()), held: Held { required, optional }, is_woken: Arc::default() };
        client.report();
        client
    }

    fn report(&mut self) -> Verdict {
        self.account.report(self.held, &self.is_woken.clone().into())
    }

    /// An idle client runs only when it is woken.
    fn verdict(&mut self) -> Verdict {
        if self.is_woken.0.swap(false, Relaxed) { self.report() } else { Verdict::Keep }
    }
}

#[test]
fn only_the_largest_client_is_ended_and_only_once_for_the_same_bytes() {
    let budget = Budget::new(100 * MIB);
    let mut clients = [30, 40, 30].map(|size| Client::holding(&budget, size * MIB, 0));
    assert_eq!(clients.each_mut().map(Client::verdict), [Verdict::Keep; 3]);
    let _later = [1, 2].map(|size| Client::holding(&budget, size * MIB, 0));
    assert_eq!(clients.each_mut().map(Client::verdict), [Verdict::Keep, Verdict::End, Verdict::Keep]);
    clients[1].account.clear();
    assert_eq!((budget.used(), clients[0].verdict(), clients[2].verdict()), (63 * MIB, Verdict::Keep, Verdict::Keep));
}

#[test]
fn far_past_the_limit_clients_end_at_once_and_the_others_wait_for_that() {
    let budget = Budget::new(100 * MIB);
    let mut clients = [30, 40, 20].map(|size| Client::holding(&budget, size * MIB, 0));
    budget.set_limit(25 * MIB);
    assert_eq!(clients.each_mut().map(Client::verdict), [Verdict::EndNow, Verdict::EndNow, Verdict::Keep]);
    assert!(budget.is_overdrawn());
    clients[..2].iter_mut().for_each(|client| client.account.clear());
    assert!(!budget.is_overdrawn());
}

#[test]
fn optional_bytes_are_refused_early_and_given_up_before_any_client_is_ended() {
    let budget = Budget::new(100 * MIB);
    let mut journal = Client::holding(&budget, 0, 70 * MIB);
    assert!(journal.account.has_room_for(5 * MIB) && !journal.account.has_room_for(6 * MIB));
    let mut other = Client::holding(&budget, 99 * MIB, 0);
    assert_eq!((journal.verdict(), other.verdict()), (Verdict::DropOptional, Verdict::Keep));
    journal.held.optional = 0;
    assert_eq!((journal.report(), other.verdict(), budget.used()), (Verdict::Keep, Verdict::Keep, 99 * MIB));
}

#[test]
fn small_amounts_and_small_changes_are_not_counted_but_add_up() {
    let budget = Budget::new(MIB);
    let mut client = Client::holding(&budget, STEP - 1, 0);
    for (bytes, counted) in [(STEP - 1, 0), (STEP, STEP), (2 * STEP - 1, STEP), (2 * STEP, 2 * STEP), (1, 0)] {
        client.held.required = bytes;
        client.report();
        assert_eq!(budget.used(), counted);
    }
}

#[test]
fn shared_bytes_count_once_and_against_each_client_that_holds_them() {
    let budget = Budget::new(100 * MIB);
    let mut other = Client::holding(&budget, 45 * MIB, 0);
    let mut listeners = [(); 3].map(|()| Account::new(budget.clone()));
    let shares = listeners.each_mut().map(|account| account.share(Waker::noop()));
    let mut total = shares[0].new_total();
    shares.iter().for_each(|share| share.set(50 * MIB));
    total.set(50 * MIB);
    assert_eq!((budget.used(), listeners.each_ref().map(Account::must_end)), (95 * MIB, [false; 3]));
    shares[1].set(60 * MIB);
    total.set(60 * MIB);
    assert_eq!((other.verdict(), listeners.each_ref().map(Account::must_end)), (Verdict::Keep, [false, true, false]));
    drop((total, other));
    assert_eq!(budget.used(), 0);
}

#[test]
fn one_use_cannot_reserve_the_part_of_another() {
    let budget = Budget::new(16 * MIB);
    let [mut first, mut second] = [(); 2].map(|()| Reservation::new(&budget, Use::Login));
    assert!(first.grow(MIB) && !second.grow(STEP) && second.grow(STEP - 1));
    assert!(Reservation::new(&budget, Use::Closing).grow(MIB));
    drop(first);
    assert!(second.grow(STEP));
    assert_eq!(budget.used(), STEP);
}
