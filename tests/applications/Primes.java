/** Sieves primes again and again, for the number of seconds in the first argument. */
public class Primes {
    static int sieve(int limit) {
        boolean[] isComposite = new boolean[limit];
        int count = 0;
        for (int n = 2; n < limit; n++) {
            if (isComposite[n]) continue;
            count++;
            for (long multiple = (long) n * n; multiple < limit; multiple += n) isComposite[(int) multiple] = true;
        }
        return count;
    }

    public static void main(String[] arguments) {
        long end = System.nanoTime() + Long.parseLong(arguments[0]) * 1_000_000_000L;
        long total = 0;
        while (System.nanoTime() < end) total += sieve(2_000_000);
        System.out.println(total);
    }
}
